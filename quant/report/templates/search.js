// The layers that have every term of the query.
function matching(layers, query) {
  const tests = termsOf(query.toLowerCase(), layers).map((term) => testFor(term, layers));
  return layers.filter((layer) => tests.every((test) => test(layer)));
}

// Words, except that a number stays with the word before it where some layer has them so, as in "group 32".
function termsOf(query, layers) {
  const terms = [];
  for (const word of query.match(/\S+/g) ?? []) {
    const phrase = `${terms.at(-1)} ${word}`;
    const joins = terms.length && isNumber(word) && layers.some(testFor(phrase, layers));
    if (joins) terms.pop();
    terms.push(joins ? phrase : word);
  }
  return terms;
}

function testFor(term, layers) {
  // These mean the decision. A quantized layer's input may be in float too.
  if (term === "float" || term === "skipped") return (layer) => !layer.quantized;
  if (term === "quantized") return (layer) => layer.quantized;
  const pattern = patternFor(term);
  const inName = (layer) => pattern.test(layer.name);
  // A number means a block, if there is such a block.
  return isNumber(term) && layers.some(inName) ? inName : (layer) => pattern.test(layer.searched);
}

// Numbers match whole: "12" is not in "128" or "fc12", and "layers.1" is not in "layers.17".
function patternFor(term) {
  if (isNumber(term)) return new RegExp(`(?<![a-z\\d])${term}(?![a-z\\d])`, "i");
  const literal = term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(literal.replace(/^\d/, "(?<!\\d)$&").replace(/\d$/, "$&(?!\\d)"), "i");
}

function isNumber(word) {
  return /^\d+$/.test(word);
}
