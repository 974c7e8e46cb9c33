import pytest

import quant
from tests import zoo

RECIPE = "# größe\nweights: {bits: 4}\n\nrules:\n  - {match: 1.10, action: skip}\n"


@pytest.fixture
def load(tmp_path):
    def read(content):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return quant.load_recipe(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_files_as_people_save_them(load, encoding, line_end):
    recipe = load(RECIPE.replace("\n", line_end).encode(encoding))
    assert (recipe.weights.bits, recipe.rules[0].match) == (4, "1.10")
    assert recipe.skip == quant.load_recipe("int8").skip


def test_text_pasted_from_a_web_page(load):
    assert load("weights:\n  bits: 4".replace(" ", "\xa0")).weights.bits == 4


def test_extends_a_file_beside_it(load, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: w4a16\nrules: [{match: a, action: skip}]")
    recipe = load("extends: base.yaml\nweights: {bits: 3}\nrules: [{match: b, action: skip}]")
    assert (str(recipe.weights), recipe.activations) == ("int3 / group 128", None)
    assert [rule.match for rule in recipe.rules] == ["a", "b"]


def test_a_change_of_granularity_drops_what_went_with_the_old_one(load):
    assert str(load("extends: w4a16\nweights: {granularity: channel}").weights) == "int4 / channel"
    assert load("extends: w8a8\nactivations: {mode: static}").activations.granularity == "tensor"


def test_a_recipe_built_in_python_extends_the_default_too():
    recipe = quant.load_recipe(quant.Recipe(weights={"bits": 4}))
    assert (recipe.weights.bits, recipe.skip) == (4, quant.load_recipe().skip)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("skip: []\nwieghts: {bits: 4}", "line 2: unknown key 'wieghts'. Did you mean 'weights'"),
        ("rules:\n- match: a\n  weights:\n    bit: 4", "line 4: unknown key 'bit'. Did you mean 'bits'"),
        ("skip: []\n\nskip: [first]", "line 3: duplicate key 'skip', first on line 1"),
        ("weights: {bits: 16}", "line 1: weights: bits must be from 2 to 8, not 16"),
        ("activations: {bits: 1}", "bits must be from 2 to 8"),
        ("weights: {bits: true}", "valid integer"),
        ("weights: {bits: 4.5}", "valid integer"),
        ("weights: 4", "mapping"),
        ("extends: fp8\nweights: {bits: 4}", "line 2: fp8 has 8 bits"),
        ("weights: {granularity: tensor, group_size: 8}", "group_size needs"),
        ("activations: {granularity: token, mode: static}", "mode: dynamic"),
        ("skip: [frist]", "unknown role. Did you mean 'first'"),
        ("rules: [{match: a}]", "needs `action`"),
        ("rules: [{action: skip}]", "needs `match`"),
        ("rules: [{match: 're:(', action: skip}]", "not a regular expression"),
        ("rules:\n- match: *.fc", "line 2: not valid YAML.*quotes"),
        ("skip: !!python/object/apply:print []", "not valid YAML"),
        ("extends: recipe.yaml", "circle"),
        ("extends: int9", "No recipe 'int9'.*int8"),
        ("", "empty"),
        ("- a", "not a mapping"),
        (b"\x89PNG\0\0", "not a text file"),
        ("format: quantplan/1\nlayers: {}", "is a plan"),
        ("a: " + "[" * 10_000, "depth limit of 20"),
        (LAUGHS, "aliases expand past"),
        ("a: &a [*a]", "aliases expand past"),
        ("#" * 2**20 + "\n", "size limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_recipes(load, text, message):
    with pytest.raises(quant.QuantplanError, match=message):
        load(text)


def test_a_rule_that_matches_nothing_names_the_nearest_layers(load):
    with pytest.raises(quant.QuantplanError, match=r"line 3: 'haed' matches no layer. Did you mean 'head'"):
        quant.make_plan(*zoo.residual(), load("rules:\n- {match: a, action: skip}\n- {match: haed, action: skip}"))
    with pytest.raises(quant.QuantplanError, match=r"write 'model.layers.0.\*'"):
        quant.make_plan(*zoo.llama(), {"rules": [{"match": "model.layers.0", "action": "skip"}]}, "eager")
