// The layers that have every term of the query.
function matching(layers, query) {
  const tests = termsOf(query.toLowerCase().replace(/\s+/g, " "), layers).map((term) => testFor(term, layers));
  return layers.filter((layer) => tests.every((test) => test(layer)));
}

const BITS = /^([\d.]+)[ -]?bits?$/;
const BLOCK = /^(block|layer)s? (\d+)$/;

// Words, except that "4 bits" and "block 17" are one term.
// So is a number and the word before it where some layer has them so, as in "group 32".
function termsOf(query, layers) {
  const terms = [];
  for (const word of query.match(/[\d.]+ bits?(?!\S)|\S+/g) ?? []) {
    const phrase = `${terms.at(-1)} ${word}`;
    const joins = terms.length && isNumber(word) && (BLOCK.test(phrase) || layers.some(testFor(phrase, layers)));
    if (joins) terms.pop();
    terms.push(joins ? phrase : word);
  }
  return terms;
}

function testFor(term, layers) {
  // These mean the decision. A quantized layer's input may be in float too.
  if (term === "float" || term === "skipped") return (layer) => !layer.quantized;
  if (term === "quantized") return (layer) => layer.quantized;
  if (BITS.test(term)) return (layer) => layer.bits.includes(term.match(BITS)[1]);
  if (BLOCK.test(term)) return blockTest(...term.match(BLOCK).slice(1), layers);
  const pattern = patternFor(term);
  const inName = (layer) => pattern.test(layer.name);
  // A type, or its start such as "q4", means the setting. Reasons also name the types that a layer did not get.
  const isType = (type) => type.startsWith(term);
  if (/\d/.test(term) && data.types.some(isType)) return (layer) => layer.types.some(isType) || inName(layer);
  // A number means a block, if there is such a block.
  return isNumber(term) && layers.some(inName) ? inName : (layer) => pattern.test(layer.searched);
}

// What the model itself calls so, as in "layer3". Else a name's first number, since a later one may be an expert's.
function blockTest(word, number, layers) {
  const spelt = ({ name }) => new RegExp(`${word}s?[._]?${number}(?!\\d)`, "i").test(name);
  const first = ({ name }) => name.match(/(?<![a-z\d])\d+(?![a-z\d])/i)?.[0] === number;
  return layers.some(spelt) ? spelt : first;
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
