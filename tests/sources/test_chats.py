"""A row becomes the very tokens that the model's template makes of the conversation that it stands for."""

import json

import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from quant import QuantplanError
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from tests import zoo

TEMPLATE = (
    "<s>{% for tool in tools or [] %}[{{ tool | tojson }}]{% endfor %}"
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.reasoning_content }}{{ turn.content }}"
    "{% if turn.tool_calls is defined %}{% for call in turn.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endif %}{% endfor %}"
)
ASK, REPLY = "How warm is it there?", "It is quite warm there."
USER, ASSISTANT = {"role": "user", "content": ASK}, {"role": "assistant", "content": REPLY}
PLAIN = f"<s><user>{ASK}<assistant>{REPLY}"
TOOLS = [{"name": "heat", "description": "Tells how warm it is in a town, to a tenth of a degree"}]
CALL = {"name": "heat", "arguments": '{"town": "Oslo"}'}
WITH_TOOLS = f'<s>[{json.dumps(TOOLS[0])}]<user>{ASK}<assistant>heat{{"town": "Oslo"}}<tool>20<assistant>{REPLY}'
CALLING = [
    USER,
    {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
    {"role": "tool", "content": "20"},
]
SHARED = zip(("human", "function_call", "observation", "gpt"), (ASK, json.dumps(CALL), "20", REPLY), strict=True)
SHARED = [{"from": role, "value": value} for role, value in SHARED]
ROWS = {
    "prompt first": ({"prompt": ASK, "prompt_id": "a1", "messages": [USER, ASSISTANT]}, PLAIN),
    "text beside": ({"messages": [USER, ASSISTANT], "text": f"{ASK} {REPLY} and so on"}, PLAIN),
    "question repeated": ({"prompt": ASK, "messages": [USER]}, f"<s><user>{ASK}"),
    "preferences": ({"chosen": [ASSISTANT], "prompt": ASK, "rejected": [{**ASSISTANT, "content": "No."}]}, PLAIN),
    "two chats": ({"completion": [ASSISTANT], "prompt": [USER]}, PLAIN),
    "JSON in a cell": ({"messages": json.dumps([USER, ASSISTANT])}, PLAIN),
    "system": ({"system": REPLY, "chat": [USER, ASSISTANT]}, PLAIN.replace("<s>", f"<s><system>{REPLY}")),
    "reasoning": ({"messages": [USER, {**ASSISTANT, "reasoning_content": "Hm."}]}, PLAIN.replace("It is", "Hm.It is")),
    "tools": ({"tools": TOOLS, "messages": [*CALLING, ASSISTANT]}, WITH_TOOLS),
    "ShareGPT's tools": ({"conversations": SHARED, "tools": json.dumps(TOOLS)}, WITH_TOOLS),
    "Alpaca": ({"instruction": ASK, "input": "", "output": REPLY}, PLAIN),
    "with input": ({"output": "20", "input": "Oslo", "instruction": ASK}, f"<s><user>{ASK}\n\nOslo<assistant>20"),
    "a number": ({"instruction": ASK, "output": 20}, f"<s><user>{ASK}<assistant>20"),
    "history": ({"instruction": ASK, "output": REPLY, "history": [[ASK, REPLY]]}, PLAIN + PLAIN[3:]),
    "from pandas": ({"messages": repr([USER, ASSISTANT])}, PLAIN),
    "Dolly": ({"instruction": ASK, "context": "", "response": REPLY, "category": "weather"}, PLAIN),
    "templated": ({"text": PLAIN}, PLAIN),
    "plain": ({"text": ASK}, f"<s>{ASK}"),
}  # fmt: skip


def chat_model(folder, template=TEMPLATE, vocabulary=257):
    core = Tokenizer(
        models.BPE({c: i for i, c in enumerate(["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=template)
    tokenizer.save_pretrained(folder)
    zoo.llama(vocab_size=vocabulary)[0].save_pretrained(folder)
    source = load_model(str(folder))
    return lambda path, **options: [
        tokenizer.decode(each["input_ids"][0]) for each in read_batches(path, source, 1, **options)
    ]


@pytest.fixture(scope="module")
def fed(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", ROWS)
def test_a_row_goes_through_the_template_whole(layout, suffix, fed, tmp_path):
    row, expected = ROWS[layout]
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert fed(tmp_path / f"a.{suffix}") == [expected]


def test_a_template_that_wants_arguments_as_text_gets_them_so(tmp_path):
    fed = chat_model(tmp_path, TEMPLATE.replace("call.function.arguments | tojson", "'' + call.function.arguments"))
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS["tools"][0]))
    assert fed(tmp_path / "a.jsonl") == [WITH_TOOLS]


def test_without_a_template_an_instruction_is_kept_and_any_columns_can_be_named(tmp_path):
    fed = chat_model(tmp_path, None)
    (tmp_path / "a.csv").write_text(f"input,instruction,output,note\nOslo,{ASK},20,cold\n")
    assert fed(tmp_path / "a.csv") == [f"<s>{ASK}\nOslo\n20"]
    assert fed(tmp_path / "a.csv", columns=["note", "input", "2"]) == [f"<s>cold\nOslo\n{ASK}"]


def test_running_text_that_has_its_start_token_gets_no_second(fed, tmp_path):
    (tmp_path / "a.txt").write_text(PLAIN)
    assert fed(tmp_path / "a.txt") == [PLAIN]


def test_half_a_character_and_a_cut_chat_do_not_pass_unseen(fed, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{**USER, "content": "\ud83d " + ASK}]}))
    said = []
    assert fed(tmp_path / "a.jsonl", length=12, tell=said.append) == ["<s><user>? How"]
    assert "1 of the 1 chats were cut at 12 tokens" in said[-1]


def test_a_token_beyond_the_embedding_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("AZz")
    with pytest.raises(QuantplanError, match=r"token 90 \('z'\), but the embedding .* has only 80"):
        chat_model(tmp_path, vocabulary=80)(tmp_path / "a.txt")
