"""Translates a test set as the commands do, but keeps every search in a file, so that a stopped run goes on."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from modeling_tattention.models.wiener.pipeline import translate_with
from modeling_tattention.tasks.translation.predict import search_batch
from tattention_runtime import ExportedModel
from tattention_runtime.exported.decoding import beam_search
from tattention_runtime.sentences import Search, output_limit, translate_lines

BEAMS, TOKENS_PER_BATCH = 4, 3000

Ids = list[list[int]]


def translate_checkpoint(model: Any, tokenizer: Any, lines: list[str], prefix: str, file: Path) -> list[str]:
    search = _kept(lambda sources: search_without_waiting(model, sources), file)
    return translate_with(search, model, tokenizer, lines, prefix, refuse=False)


def translate_export(model: ExportedModel, lines: list[str], file: Path) -> list[str]:
    settings, graphs = model.description, (model._graphs["encoder"], model._graphs["decoder"])

    def one(ids: list[int]) -> list[int]:
        return [settings["start_id"], *beam_search(*graphs, ids, output_limit(len(ids)), BEAMS, settings)]

    search, limits = (
        _kept(lambda batch: list(map(one, batch)), file),
        (settings["context_length"], settings["stop_ids"]),
    )
    return translate_lines(search, model._tokenizer, lines, *limits, prefix=settings["prefix"], refuse=False)


def check_search(model: Any, tokenizer: Any, sources: Ids) -> None:
    """Stops the study unless its search gives what the command's `generate` does."""
    for ids, found in zip(sources, search_without_waiting(model, sources), strict=True):
        if search_batch(model, tokenizer, torch.tensor([ids]), BEAMS)[0].tolist() != found:
            raise SystemExit(f"generate() translates this otherwise: {tokenizer.decode(ids)}")


@torch.no_grad()
def search_without_waiting(model: Any, sources: Ids) -> Ids:
    """The beam search of `generate`, except that a finished sentence leaves the batch, which nearly halves the time."""
    with ExitStack() as hooks:
        for layer in [module for name, module in model.named_modules() if name.endswith(".cross_attn")]:
            hooks.enter_context(layer.register_forward_pre_hook(_beams_as_queries))
            hooks.enter_context(layer.register_forward_hook(lambda _, __, y: (y[0].flatten(0, 1)[:, None], None)))
        return _search(model, sources, shares_source=model.config.model_type == "wiener")


def _beams_as_queries(_: Any, inputs: Any) -> Any:
    """Lets the beams of a source read one copy of its keys and values."""
    states, mask, source, cache = inputs
    return states.view(len(source), -1, states.shape[-1]), mask, source, cache


def _search(model: Any, sources: Ids, shares_source: bool) -> Ids:
    start, end = model.generation_config.decoder_start_token_id, model.config.eos_token_id
    ids = pad_sequence([torch.tensor(row) for row in sources], batch_first=True)
    mask = (torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in sources])[:, None]).long()
    encoded, cache = model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state, None
    beams = [(owner, [start], 0.0) for owner in range(len(sources))]  # each source's lie together
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in sources]
    while beams:
        owners, texts, totals = zip(*beams, strict=True)
        last, length, width = torch.tensor([text[-1:] for text in texts]), len(texts[0]), owners.count(owners[0])
        output = model(encoder_outputs=(encoded,), attention_mask=mask, decoder_input_ids=last, cache=cache)
        scores = output.logits[:, -1].log_softmax(-1).add_(torch.tensor(totals)[:, None])
        best, places = (part.tolist() for part in scores.view(len(beams) // width, -1).topk(2 * BEAMS))
        beams, rows, cache = [], [], output.cache
        for group, owner in enumerate(owners[::width]):
            going_on = []
            for rank, (total, place) in enumerate(zip(best[group], places[group], strict=True)):
                row, token = divmod(place + group * width * scores.shape[1], scores.shape[1])
                if token != end and length < output_limit(len(sources[owner])):
                    going_on.append((row, (owner, [*texts[row], token], total)))
                elif rank < BEAMS:
                    finished[owner].append((total / length, [*texts[row], token]))
            finished[owner] = done = sorted(finished[owner], key=lambda entry: -entry[0])[:BEAMS]
            if going_on and (len(done) < BEAMS or going_on[0][1][2] / length > done[-1][0]):
                rows += [row for row, _ in going_on[:BEAMS]]
                beams += [beam for _, beam in going_on[:BEAMS]]
        kept = torch.tensor(rows, dtype=torch.long)
        cache.self_attention_cache.reorder_cache(kept)
        kept = kept[::BEAMS] // width if shares_source else kept
        if kept.shape[0] != len(mask):
            cache.cross_attention_cache.reorder_cache(kept)
            encoded, mask = encoded[..., :1][kept], mask[kept]  # only its shape is still needed
    return [done[0][1] for done in finished]


def _kept(search: Callable[[Ids], Ids], file: Path) -> Search:
    lines = file.read_text().splitlines() if file.exists() else []
    found = {tuple(source): output for source, output in map(json.loads, lines)}

    def kept_search(sources: Ids) -> Iterator[tuple[int, list[int]]]:
        new = sorted({tuple(ids) for ids in sources} - found.keys(), key=lambda ids: (len(ids), ids))
        while new:
            size = max(1, sum((count + 1) * len(ids) <= TOKENS_PER_BATCH for count, ids in enumerate(new)))
            batch, new = new[:size], new[size:]
            results = dict(zip(batch, search([list(ids) for ids in batch]), strict=True))
            found.update(results)
            with file.open("a") as opened:
                opened.write("".join(json.dumps(entry) + "\n" for entry in results.items()))
        return enumerate(found[tuple(ids)] for ids in sources)

    return kept_search
