"""Time and memory to prepare a corpus for `train lm`: reading, training a BPE tokenizer and encoding. Needs Linux.

    python scripts/benchmarks/corpus_scaling.py TEXT [--megabytes 4 40]

Each corpus is TEXT, repeated, and is prepared in a new process. Memory is the peak that the process adds, without the
pages of its temporary files, which the system takes back when it needs them.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

from modeling_tattention.data.tokenizer import train_tokenizer
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.data.text.encoding import encode_corpus


def own_megabytes(process: int | str | None) -> float:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) / 1e3 if found else 0.0


def prepare(path: str, results: multiprocessing.SimpleQueue) -> None:
    before, start = own_megabytes("self"), time.process_time()
    corpus = read_corpus(path)
    tokens = encode_corpus(corpus, train_tokenizer(corpus, "bpe", 1024))
    results.put((len(tokens), time.process_time() - start, before))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[4, 40])
    args = parser.parse_args()
    text, processes = args.text.read_bytes(), multiprocessing.get_context("fork")
    print("| Corpus, MB | Tokens | CPU seconds | Added memory, MB |\n|---|---|---|---|")
    for megabytes in args.megabytes:
        with tempfile.NamedTemporaryFile(suffix=".txt") as file:
            file.writelines([text] * max(1, round(1e6 * megabytes / len(text))))
            file.flush()
            results, peak = processes.SimpleQueue(), 0.0
            process = processes.Process(target=prepare, args=(file.name, results))
            process.start()
            while process.is_alive():
                peak = max(peak, own_megabytes(process.pid))
                time.sleep(0.02)
            if process.exitcode:
                raise SystemExit(process.exitcode)
            tokens, seconds, before = results.get()
            print(f"| {file.tell() / 1e6:.1f} | {tokens:,} | {seconds:.1f} | {peak - before:.0f} |", flush=True)


if __name__ == "__main__":
    main()
