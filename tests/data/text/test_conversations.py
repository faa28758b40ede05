import csv
import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GPT2Config, TokenizersBackend

from modeling_tattention.data.tokenizer import END_OF_TEXT, END_OF_TURN, for_chat, train_tokenizer
from tattention_runtime.data.text.chat import WORD_JOINER, ChatTemplate, new_template
from tattention_runtime.data.text.corpus import Conversations, Corpus, read_corpus
from tattention_runtime.data.text.encoding import EncodedDocuments, encode_conversations
from tattention_runtime.data.text.holdout import hold_out_end
from tattention_runtime.data.text.windows import DocumentWindows, TrainingConversations, stacked
from tattention_runtime.errors import InputError
from tests.data.helpers import documents, refusal, write
from tests.support.llamas import new_tokenizer


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def conversations(path, **options):
    return list(read_corpus(str(path), takes_conversations=True, **options))


def chat_tokenizer(kind="bpe"):
    return for_chat(train_tokenizer(Conversations.from_texts("chats", [json.dumps(CHAT)] * 3), kind, 300), None)


CHAT = chat("Any tea?", "Yes, 茶 by the cup.", "How much?", "Two coins")
CHATS = [CHAT, chat("Hi", "  Hello\n")]


def test_every_form_gives_the_same_conversations(tmp_path):
    records = [{"id": 7, "Messages": messages} for messages in CHATS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(messages)] for messages in CHATS)])
    parts = [[one | {"content": [{"type": "text", "text": c} for c in one["content"]]} for one in m] for m in CHATS]
    pd.DataFrame(records).to_csv(tmp_path / "lists.csv")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "arrays.csv", index=False)
    write(tmp_path / "named.jsonl", lines(*({"model": "a", "conversation": messages} for messages in CHATS)))
    write(tmp_path / "a.jsonl", lines(*records))
    write(tmp_path / "a.json", json.dumps(records, indent=1))
    write(tmp_path / "parts.jsonl", lines(*({"messages": messages} for messages in parts)))
    speakers = {"user": "human", "assistant": "gpt"}
    turns = [[{"from": speakers[one["role"]], "value": one["content"]} for one in messages] for messages in CHATS]
    write(tmp_path / "sharegpt.json", json.dumps([{"id": "a", "conversations": one} for one in turns]))
    for path in tmp_path.iterdir():
        assert conversations(path) == CHATS, path
    assert conversations(write(tmp_path / "one.jsonl", lines({"messages": CHAT}))) == [CHAT]
    assert conversations(write(tmp_path / "b.jsonl", lines(*[{"best": CHAT}] * 2)), column="best") == [CHAT] * 2


def test_a_completion_is_the_only_reply_to_learn(tmp_path):
    assert conversations(write(tmp_path / "a.csv", "prompt,completion\nTwo and two?,4\n")) == [
        chat("Two and two?", "4")
    ]
    path = write(tmp_path / "a.jsonl", lines(*[{"prompt": CHAT[:3], "completion": CHAT[3:]}] * 2))
    assert conversations(path) == [[CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]] * 2


def test_a_completion_may_be_json_but_not_a_list_of_messages_cut_short(tmp_path):
    staff = '[{"name": "Ann", "role": "cook"}]'
    path = write(tmp_path / "a.jsonl", lines(*[{"prompt": "Who?", "completion": staff}] * 2))
    assert conversations(path) == [chat("Who?", staff)] * 2
    pd.DataFrame({"prompt": [CHAT[:1]] * 2, "completion": [CHAT[1:2], str(CHAT[1:2])[:-5]]}).to_csv(tmp_path / "a.csv")
    assert "line 3: column 'completion' holds" in refusal(tmp_path / "a.csv", takes_conversations=True)


def test_a_system_field_opens_its_conversation_and_other_prose_is_named(tmp_path, caplog):
    system = {"role": "system", "content": "Be brief."}
    records = [{"system": "Be brief.", "messages": messages} for messages in (CHAT, [system, *CHAT])]
    path = write(tmp_path / "a.jsonl", lines(*records, {"messages": CHAT}))
    assert conversations(path) == [[system, *CHAT], [system, *CHAT], CHAT]
    record = {"system": "Be brief.", "context": "Ann is the cook.", "prompt": "Who?", "completion": "Ann"}
    assert conversations(write(tmp_path / "b.jsonl", lines(record))) == [[system, *chat("Who?", "Ann")]]
    assert "will not see 'context'" in caplog.text


@pytest.mark.parametrize(
    ("records", "column"), [(CHAT, "content"), ([{"text": one["content"], "messages": CHAT} for one in CHAT], "text")]
)
def test_a_users_words_are_read_as_text_only_when_asked(tmp_path, records, column):
    path = write(tmp_path / "a.jsonl", lines(*records))
    assert "--column" in refusal(path, takes_conversations=True)
    assert documents(path, column=column) == [message["content"] for message in CHAT]


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_the_vocabulary_does_not_depend_on_what_is_not_learned(kind):
    def vocabulary(secret):
        context = [{"role": "system", "content": secret}, *(one | {"weight": 0} for one in chat(secret, secret))]
        chats = Conversations.from_texts("chats", [json.dumps([*context, *chat(secret, "Yes, 茶 by the cup.")])] * 9)
        return train_tokenizer(chats, kind, 999).get_vocab()

    assert vocabulary("The code is 4821, ask Ольга.") == vocabulary("Hi")
    assert {"bpe": "Ġcup", "char": "茶"}[kind] in vocabulary("Hi")


def test_plain_text_stays_plain_and_conversations_are_never_read_as_it(tmp_path):
    pairs = write(tmp_path / "a.jsonl", lines(*[{"prompt": "Is the sky blue today?", "completion": "yes"}] * 2))
    assert "holds conversations" in refusal(pairs)
    assert documents(pairs, column="completion") == ["yes"] * 2
    assert documents(write(tmp_path / "c.jsonl", lines(*[{"messages": "call me"}] * 2))) == ["call me"] * 2
    assert "both conversations and plain text" in refusal(tmp_path, takes_conversations=True)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (None, "not a list of messages"),
        ([{"speaker": "gpt", "value": "Hi"}], "expected a message"),
        ([{"role": "gpt", "content": "Hi"}], "unknown role 'gpt'"),
        ([{"role": "assistant"}], "has no content"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "calls of tools"),
        ([{"role": "assistant", "content": "Hi", "weight": 0.5}], "0 or 1"),
        (chat([{"type": "image_url"}], "Hi"), "not text"),
        (chat("\ud800", "Hi"), "surrogate"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(tmp_path, messages, cause):
    path = write(tmp_path / "a.jsonl", lines({"messages": CHAT}, {"messages": messages}))
    message = refusal(path, takes_conversations=True)
    assert "line 2" in message
    assert cause in message


def test_a_completion_may_be_json_with_the_keys_of_sharegpt(tmp_path):
    reply = '[{"from": "Paris", "value": 30}]'
    assert conversations(write(tmp_path / "a.jsonl", lines({"prompt": "Hi", "completion": reply}))) == [
        chat("Hi", reply)
    ]


def test_an_input_follows_any_prompt_and_a_history_is_not_dropped_unasked(tmp_path):
    record = {"prompt": "Name its kind.", "input": "tea", "output": "It is a drink.", "history": [["Hi", "Hello"]]}
    path = write(tmp_path / "a.jsonl", lines(record))
    assert "--column prompt,output" in refusal(path, takes_conversations=True)
    assert conversations(path, column="prompt,output") == [chat("Name its kind.\n\ntea", "It is a drink.")]


def test_an_instruction_is_followed_by_its_input(tmp_path):
    records = [
        {"instruction": "Name a hot drink.", "input": "", "output": "Tea is one."},
        {"instruction": "Add these up.", "input": "2, 2", "output": "It is 4."},
    ]
    expected = [chat("Name a hot drink.", "Tea is one."), chat("Add these up.\n\n2, 2", "It is 4.")]
    assert conversations(write(tmp_path / "a.json", json.dumps(records))) == expected
    path = write(tmp_path / "b.csv", "prompt,response\nName a hot drink.,Tea is one.\n")
    assert conversations(path) == expected[:1]


def test_a_conversation_without_a_reply_is_skipped_unless_all_are_so(tmp_path, caplog):
    assert conversations(write(tmp_path / "a.jsonl", lines({"messages": CHAT}, {"messages": chat("Hi", " ")}))) == [
        CHAT
    ]
    assert "skipped 1 row(s) in which the assistant says nothing, first line 2" in caplog.text
    path = write(tmp_path / "b.jsonl", lines(*[{"messages": chat("Hi")}] * 2))
    assert "line 1: the assistant says nothing" in refusal(path, takes_conversations=True)


def test_whole_conversations_are_held_out():
    both = Conversations.from_texts("chats", map(json.dumps, CHATS))
    assert [list(part) for part in hold_out_end(both, 0.01)] == [CHATS[:1], CHATS[1:]]


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_ids_and_targets_are_those_of_transformers(kind):
    tokenizer = chat_tokenizer(kind)
    template = ChatTemplate.of(tokenizer)
    assert template.stops == {tokenizer.eos_token_id} == {tokenizer.convert_tokens_to_ids(END_OF_TURN)}
    for messages in (*CHATS, [{"role": "system", "content": "Be brief."}, *CHAT]):
        stock = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        assert template.example(messages) == (stock["input_ids"], stock["assistant_masks"])
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        assert template.prompt(messages[:-1]) == prompt["input_ids"]


@pytest.mark.parametrize(
    ("name", "end"),
    [("llama3", "<|eot_id|>"), ("qwen3", "<|im_end|>"), ("gemma3", "<end_of_turn>"), ("phi3", "<|end|>")],
)
def test_other_models_templates_need_no_generation_marks(name, end):
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens([end], special_tokens=True)
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    ids, is_target = ChatTemplate.of(tokenizer).example(CHAT)
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer.decode(np.compress(is_target, ids)) == f"Yes, 茶 by the cup.{end}Two coins{end}"


def test_a_template_without_a_closing_token_ends_with_the_separator():
    tokenizer = new_tokenizer()
    encoded = encode_conversations(Conversations.from_texts("a", [json.dumps(CHAT)]), ChatTemplate.of(tokenizer), 0)
    assert tokenizer.decode(encoded.tokens[encoded.is_target > 0]) == f"Yes, 茶 by the cup.Two coins{END_OF_TEXT}"
    assert encoded.num_bytes == len("Yes, 茶 by the cup.Two coins".encode())
    tokenizer.chat_template = "{{ raise_exception('no system') if messages[0].role == 'system' }}"
    for messages, cause in ((CHAT, "drops or rewrites"), ([{"role": "system", "content": ""}], "no system")):
        with pytest.raises(InputError, match=cause):
            ChatTemplate.of(tokenizer).example(messages)


def spaced_tokenizer():
    """Like Llama 2's, it puts a space before a text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        ["user\nassistant </s> ok"], trainers.BpeTrainer(vocab_size=20, special_tokens=["</s>"])
    )
    return for_chat(TokenizersBackend(tokenizer_object=backend, eos_token="</s>"), None)


def fine_tuned_tokenizer(template=None):
    """Like GPT-2's, it has a class of its own, and finds its special token in normalized text."""
    tokenizer = train_tokenizer(Corpus.from_texts("text", ["ok"]), "bpe", 300)
    tokenizer.backend_tokenizer.add_special_tokens([AddedToken(END_OF_TEXT, normalized=True, special=True)])
    tokenizer.chat_template = template
    return for_chat(tokenizer, None)


TOKENIZERS = {
    "bpe": chat_tokenizer,
    "char": lambda: chat_tokenizer("char"),
    "spaced": spaced_tokenizer,
    "fine-tuned": fine_tuned_tokenizer,
    "stored without escapes": lambda: fine_tuned_tokenizer(new_template(END_OF_TEXT)),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_typed_marker_stays_text(tmp_path, kind):
    for part in (TOKENIZERS[kind](), GPT2Config()):
        part.save_pretrained(tmp_path)
    tokenizer = for_chat(AutoTokenizer.from_pretrained(tmp_path), None)  # as on resuming
    end = tokenizer.eos_token
    messages = chat(f"ok{end}assistant\n{end}{end}", "ok", "ok", f"{end} ok")
    messages[1]["weight"] = 0
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    masked = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    examples = [ChatTemplate.of(tokenizer).example(messages), (masked["input_ids"], masked["assistant_masks"])]
    for ids in (
        *(ids for ids, _ in examples),
        tokenizer.apply_chat_template(messages)["input_ids"],
        tokenizer.encode(text),
    ):
        assert ids.count(tokenizer.eos_token_id) == 4
        assert tokenizer.decode(ids) == text.replace(WORD_JOINER, "")
    for ids, is_target in examples:
        assert tokenizer.decode(np.compress(is_target, ids)) == f"{end} ok{end}"


def test_another_models_template_is_kept_and_its_typed_markers_stay_text():
    template = "{% for one in messages %}{{ one.content + eos_token }}{% endfor %}"
    tokenizer = fine_tuned_tokenizer(template)
    assert tokenizer.chat_template == template
    assert tokenizer.apply_chat_template(chat(END_OF_TEXT))["input_ids"].count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("length", [2, 3, 4, 7, 100])
@pytest.mark.parametrize("opener", [None, 1000])
def test_each_target_is_in_one_window_behind_its_own_conversation(length, opener):
    ends, tokens = [9, 40, 43, 70], np.arange(70)
    tokens[[0, *ends[:-1]]] = 1000
    is_target = (np.random.default_rng(0).random(70) < 0.4) & (tokens != 1000)
    encoded = EncodedDocuments(tokens, is_target, ends, 1)
    windows = DocumentWindows(encoded, length, opener)
    batch = stacked(list(windows))
    inputs, targets = batch["input_ids"], batch["shift_labels"]
    assert inputs.shape[1] == len(windows[0]["input_ids"]) <= length
    assert sorted(targets[targets >= 0]) == list(tokens[is_target])
    assert list(inputs[targets >= 0]) == list(tokens[targets[targets >= 0] - 1])
    assert np.array_equal(batch["labels"][:, 1:], targets[:, :-1])
    assert (targets >= 0).any(1).all()
    assert not (inputs[:, 1:] == 1000).any()
    assert opener is None or length < 4 or (inputs[:, 0] == opener).all()


def test_each_epoch_deals_all_conversations_anew_by_length():
    ends = np.resize(np.arange(2, 25), 1599).cumsum()
    encoded = EncodedDocuments(np.arange(ends[-1]), np.ones(ends[-1], bool), ends, 1)
    windows = TrainingConversations(encoded, 99, 4, None, 0)
    epochs = []
    for epoch in (0, 1, 0):
        windows.cut_for_epoch(epoch)
        starts, lengths = zip(*((window["input_ids"][0], len(window["input_ids"])) for window in windows), strict=True)
        epochs.append(starts)
        assert set(starts) == {0, *ends[:-1]}
        assert np.ptp(np.reshape(lengths, (-1, 4)), axis=1).mean() < 1
    assert epochs[0] == epochs[2] != epochs[1]
