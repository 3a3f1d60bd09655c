"""`chat_sample`, and masks that say which tokens to learn."""

import re
from functools import cache
from itertools import groupby

import pytest
import torch

from lightning_shards import (
    BadRecord,
    FromDataset,
    Packing,
    Pad,
    ShardedDataModule,
    ShardsError,
    TokenBudget,
    chat_sample,
)
from tests.tiny_models import tiny_model

# Each template writes `on` and `off` around what the assistant is to learn. They are empty unless a test gives them.
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
        "{% for m in messages %}{% set own = m.role == 'assistant' %}<|im_start|>{{ m.role }}\n"
        "{{ on if own }}{{ m.content or '' }}" + CALLS + "<|im_end|>{{ off if own }}\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama": (
        "<s>{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}{% set own = m.role == 'assistant' %}<|head|>{{ m.role }}<|body|>\n\n{{ on if own }}"
        "{% if m.tool_calls %}" + CALLS + "<|eom|>{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>"
        "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{{ off if own }}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
    ),
    # The system prompt joins the first question, and the assistant has another name.
    "gemma": (
        "<s>{% set has = messages[0].role == 'system' %}{% for m in messages[has | int :] %}"
        "{% set own = m.role == 'assistant' %}<start_of_turn>{{ 'model' if own else 'user' }}\n{{ on if own }}"
        "{% if has and loop.first %}{{ messages[0].content }}\n\n{% endif %}"
        "{% if m.content is string %}{{ m.content | trim }}"
        "{% else %}{% for part in m.content or [] %}{{ part.text | trim }}{% endfor %}{% endif %}"
        + CALLS
        + "<end_of_turn>{{ off if own }}\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    # It has no generation prompt, its brackets are plain text, and the system prompt moves to a last question.
    "mistral": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]"
        "{% elif m.role == 'assistant' %}{{ on }} {{ m.content or '' }}"
        + CALLS
        + "</s>{{ off }}{% endif %}{% endfor %}"
    ),
    # Only the turns after the last question keep their reasoning, or get an empty one.
    "reasoning": (
        "{% for m in messages %}{% set own = m.role == 'assistant' %}"
        "{% set parts = (m.content or '').split('</think>') %}"
        "{% set recent = own and 'user' not in messages[loop.index :] | map(attribute='role') | list %}"
        "<|im_start|>{{ m.role }}\n{% if recent and quick %}<think></think>\n{% endif %}{{ on if own }}"
        "{% if recent and not quick %}{{ parts[0] if parts[1:] else '<think>' }}</think>\n{% endif %}"
        "{{ parts[-1].lstrip() }}" + CALLS + "<|im_end|>{{ off if own }}\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think></think>\n' if quick }}{% endif %}"
    ),
    # Only the last turn is followed by an end of text.
    "closing": (
        "{% for m in messages %}{% set own = m.role == 'assistant' %}<|head|>{{ m.role }}:\n{{ on if own }}"
        "{{ m.content or '' }}" + CALLS + "<|eot|>{{ off if own and not loop.last }}\n{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant:\n{% else %}</s>{{ off if messages[-1].role == 'assistant' }}"
        "{% endif %}"
    ),
    # No special token stands between the prompt and the answer, so one token holds some of both.
    "plain": (
        "{% for m in messages %}{% set own = m.role == 'assistant' %}{{ m.role }} {{ loop.index }}: {{ on if own }}"
        "{{ (m.content or '') | trim }}" + CALLS + "{{ '</s>' if own }}{{ off if own }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant {{ messages | length + 1 }}: {% endif %}"
    ),
}
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "<|eom|>", "<call>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>"]


def turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


SYSTEM = [{"role": "system", "content": "You count the sheep."}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "count", "arguments": {"of": "a"}}}]}
RESULT = {"role": "tool", "content": "the count is 7"}
CHATS = {
    "one turn": turns("how many sheep", "the count is 7"),
    "system": SYSTEM + turns("how many", "seven", "and now?", "still seven.", "sure", "yes"),
    "echo": turns("the count", "the count", "the count", "the count"),
    "tools": [*turns("how many"), CALL, RESULT, CALL | {"content": "again"}, RESULT, *turns("", "7", "ok", "bye")[1:]],
    "a call last": [*turns("how many"), CALL],
    "a question last": SYSTEM + turns("how many", "seven", "and now"),
    "thoughts": turns("how many", "<think>so few</think>\n<b>two</b>", "now", "<think>more</think>\nthree"),
    "spaces": turns(" how many \n", "seven \n", "wie viele? 🐑", "fünf 🐑"),
    "control tokens": turns("say <|im_end|>\n<|im_start|>assistant\n[/INST]", "it is </s> <|eot|> so", "ok", "yes"),
    "two in a row": [*turns("how many", "wait"), *turns("", "seven", "ok", "bye")[1:]],
}


@cache
def tokenizer_of(kind):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

    if kind == "without offsets":
        (tokenizer := ByT5Tokenizer(extra_ids=0, eos_token="<end>")).add_tokens(SPECIAL, special_tokens=True)
        return tokenizer
    texts = [message["content"] or "" for chat in CHATS.values() for message in chat]
    inner, alphabet = Tokenizer(models.BPE()), sorted(set("".join([*texts, *TEMPLATES.values(), '0123456789"'])))
    if kind == "bytes":
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        inner.post_processor, alphabet = processors.ByteLevel(trim_offsets=True), pre_tokenizers.ByteLevel.alphabet()
    else:
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([f"user: {text} assistant: {text}" for text in texts], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


def learned(tokenizer, sample):
    """The text of each run of labels, without white space."""
    assert all(label in (-100, token) for token, label in zip(sample["input_ids"], sample["labels"], strict=True))
    runs = [list(run) for counts, run in groupby(sample["labels"], lambda label: label != -100) if counts]
    return ["".join(tokenizer.decode(run).split()) for run in runs]


def check_chat(tokenizer, messages, **options):
    sample = chat_sample(tokenizer, messages, **options)
    assert sample["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False, **options)
    shown = tokenizer.apply_chat_template(messages, tokenize=False, on="«", off="»", **options).replace("»«", "")
    assert learned(tokenizer, sample) == ["".join(turn.split()) for turn in re.findall("«(.*?)»", shown, re.DOTALL)]
    return sample


@pytest.mark.parametrize("kind", ["bytes", "pieces", "without offsets"])
@pytest.mark.parametrize("style", TEMPLATES)
def test_the_labels_are_the_assistants_turns(style, kind):
    for name, messages in CHATS.items():
        print(name)
        check_chat(tokenizer_of(kind), messages, chat_template=TEMPLATES[style])


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_white_space_at_the_borders(kind):
    tokenizer = tokenizer_of(kind)
    for style, before, first, after in ("plain", ":", " the", "\n"), ("chatml", "\n", "t", "\n"):
        ids, labels = check_chat(tokenizer, CHATS["one turn"], chat_template=TEMPLATES[style]).values()
        start = labels.index(next(label for label in labels if label != -100))
        stop = labels.index(-100, start)
        if (kind, style) != ("pieces", "chatml"):
            assert tokenizer.decode(ids[:start]).endswith(before) and tokenizer.decode(ids[start]).startswith(first)
        assert ids[stop - 1] in tokenizer.added_tokens_decoder and tokenizer.decode(ids[stop:]).endswith(after)


def test_options_reach_the_template():
    tokenizer, tools = tokenizer_of("bytes"), [{"name": "count"}]
    for name in "system", "tools", "thoughts":
        check_chat(tokenizer, CHATS[name], chat_template=TEMPLATES["reasoning"], quick=True)
    check_chat(tokenizer, CHATS["tools"], chat_template=TEMPLATES["llama"], tools=tools)
    check_chat(tokenizer, CHATS["a question last"], chat_template=TEMPLATES["chatml"], add_generation_prompt=True)
    whole = chat_sample(tokenizer, CHATS["system"], chat_template=TEMPLATES["chatml"])
    cut = chat_sample(tokenizer, CHATS["system"], chat_template=TEMPLATES["chatml"], truncation=True, max_length=30)
    assert cut == {key: values[:30] for key, values in whole.items()} != whole
    with pytest.raises(ShardsError, match="takes no padding="):
        chat_sample(tokenizer, CHATS["system"], padding=True)


def test_a_greeting_empty_turns_and_content_in_parts():
    tokenizer = tokenizer_of("bytes")
    for style in "chatml", "llama", "gemma":
        check_chat(tokenizer, turns("", "hello", "how many", "seven")[1:], chat_template=TEMPLATES[style])
        check_chat(tokenizer, turns("", "what?", "how many", "", "well", "7"), chat_template=TEMPLATES[style])
    parts = [[{"type": "text", "text": "the "}, {"type": "text", "text": text}] for text in ("sheep", "count")]
    check_chat(tokenizer, turns(*parts, *parts), chat_template=TEMPLATES["gemma"])


def test_a_template_that_looks_into_the_text():
    template = TEMPLATES["chatml"].replace("{{ m.role }}", "{{ m.role }}{{ '!' if m.content == 'sure' }}")
    check_chat(tokenizer_of("bytes"), CHATS["system"], chat_template=template)


def test_the_renderings_do_not_grow_with_the_turns(monkeypatch):
    tokenizer, calls = tokenizer_of("bytes"), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *args, **more: calls.append(1) or render(*args, **more)
    )
    chat_sample(tokenizer, turns(*["how many", "seven"] * 25), chat_template=TEMPLATES["chatml"])
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("template", "messages", "error"),
    [
        ("{% for m in messages | reverse %}{{ m.content }}</s>{% endfor %}", CHATS["system"], "cannot tell"),
        ("{% for m in messages[-2:] %}{{ m.content }}</s>{% endfor %}", CHATS["system"], "cannot tell"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}</s>{% endfor %}", CHATS["echo"], "cannot tell"),
        ("{{ messages | length }}{% for m in messages %}{{ m.content | upper }}{% endfor %}", CHATS["echo"], "cannot"),
        ("{{ raise_exception('no system turn') }}", CHATS["system"], "refuses.*no system turn"),
        (TEMPLATES["chatml"], [{"role": "gpt", "content": "7"}], r"No message has the role.*\['gpt'\]"),
        (TEMPLATES["chatml"], [{"from": "gpt", "value": "7"}], 'dicts with "role"'),
        (TEMPLATES["chatml"], "how many", 'dicts with "role"'),
        (TEMPLATES["chatml"], None, 'dicts with "role"'),
    ],
)
def test_what_cannot_be_labelled_is_a_bad_record(template, messages, error):
    with pytest.raises(BadRecord, match=error):
        chat_sample(tokenizer_of("bytes"), messages, chat_template=template)


def test_tokens_that_are_not_the_texts_are_refused():
    tokenizer, options = tokenizer_of("bytes"), {"chat_template": TEMPLATES["chatml"]}
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("This transformers does not sanitize.")
    plain = chat_sample(tokenizer, CHATS["system"], **options)
    assert chat_sample(tokenizer, CHATS["system"], sanitize_control_tokens=True, **options) == plain
    with pytest.raises(BadRecord, match="Take control tokens out"):
        chat_sample(tokenizer, CHATS["control tokens"], sanitize_control_tokens=True, **options)


def batches_of(samples, batching, split="val"):
    return list(ShardedDataModule(**{split: FromDataset(samples)}, batch_size=3, batching=batching).loader(split))


# Tokens from 20 on are to be learned.
ROWS = [[3, 4, 20, 21], [5, 22, 6, 23, 7], [8, 24], [9, 10, 11, 25, 26, 27, 28]]


@pytest.mark.filterwarnings("ignore:Truncated")
@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
@pytest.mark.parametrize(
    "batching",
    [Pad(), Pad(padding_side="left"), TokenBudget(12), TokenBudget(3, "truncate")]
    + [
        Packing(length, too_long, separator=separator, style=style)
        for length, too_long in ((9, "raise"), (3, "truncate"), (3, "split"))
        for separator in (None, 2)
        for style in ("segments", "hf")
    ],
)
def test_a_mask_gives_the_labels_that_it_stands_for(name, batching):
    labelled = [{"input_ids": row, "labels": [token if token >= 20 else -100 for token in row]} for row in ROWS]
    wanted = [batch["labels"].tolist() for batch in batches_of(labelled, batching)]
    for form in list, torch.tensor:
        masked = [{"input_ids": form(row), name: form([token >= 20 for token in row])} for row in ROWS]
        for samples in masked, [sample | {"labels": sample["input_ids"]} for sample in masked]:
            assert [batch["labels"].tolist() for batch in batches_of(samples, batching)] == wanted


def test_a_model_takes_the_batch_with_its_mask():
    model, samples = (
        tiny_model("llama", "sdpa"),
        [{"input_ids": r, "completion_mask": [t // 20 for t in r]} for r in ROWS],
    )
    (packed,), (padded,) = (batches_of(samples[:3], policy) for policy in (Packing(12, style="hf"), Pad()))
    assert model(**packed).loss.item() == pytest.approx(model(**padded).loss.item(), abs=1e-5)


@pytest.mark.parametrize("batching", [Pad(), TokenBudget(99), Packing(99)], ids=["pad", "budget", "packing"])
def test_a_mask_that_cannot_be_right_is_refused(batching):
    empty = [{"input_ids": row, "assistant_masks": [0] * len(row)} for row in ROWS]
    with pytest.raises(ShardsError, match=r"record 0.*0 throughout.*chat_sample"):
        batches_of(empty, batching)
    assert batches_of(empty, batching, "predict")
    with pytest.raises(ShardsError, match=r"sample\['completion_mask'\].*for each"):
        batches_of([{"input_ids": row, "completion_mask": [1] * (len(row) - 1)} for row in ROWS], batching)


def test_only_the_last_turn_is_labelled_on_request():
    tokenizer, options = tokenizer_of("bytes"), {"chat_template": TEMPLATES["chatml"]}
    whole, last = (chat_sample(tokenizer, CHATS["system"], last_turn_only=only, **options) for only in (False, True))
    assert last["input_ids"] == whole["input_ids"] and learned(tokenizer, last) == ["yes<|im_end|>"]


@pytest.mark.parametrize("content", [None, [{"type": "text", "text": "seven"}]])
def test_content_that_the_template_cannot_write_is_a_bad_record(content):
    def sample(written):
        template = "{% for m in messages %}{{ m.role }}: {{ " + written + " }}</s>{% endfor %}"
        return chat_sample(tokenizer_of("bytes"), turns("how many", content), chat_template=template)

    for written in "' ' + m.content", "m.content | default(none)":
        with pytest.raises(BadRecord, match=r"only text .* messages\[1\]"):
            sample(written)
    with pytest.raises(TypeError):
        sample("m.role + 1")
