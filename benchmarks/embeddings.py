"""Real vectors of the installed packages' docstrings: TF-IDF, and all-MiniLM-L6-v2's embeddings.

The first call downloads the model from Hugging Face and takes some minutes. data/ keeps the result.
"""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES, TOKENS = 100_000, 400_000
FOLDER = Path(__file__).parent.parent / "data"
BATCH = 64


def _docstrings() -> Iterator[str]:
    for file in Path(sysconfig.get_path("purelib")).rglob("*.py"):
        yield from re.findall(r'"""(.*?)"""', file.read_text(errors="replace"), re.DOTALL)


def tf_idf(terms: str) -> Path:
    """A sparse .npz file of the longer docstrings' "words", or of those and their "pairs"."""
    if not (path := FOLDER / f"tf-idf-{terms}.npz").exists():
        from scipy.sparse import save_npz
        from sklearn.feature_extraction.text import TfidfVectorizer

        texts = sorted({text for text in _docstrings() if len(text.split()) >= 30})
        options = {"ngram_range": (1, 2), "min_df": 3} if terms == "pairs" else {}
        FOLDER.mkdir(exist_ok=True)
        save_npz(path, TfidfVectorizer(**options).fit_transform(texts))
    return path


def _sentences() -> list[str]:
    found = set()
    for docstring in _docstrings():
        for text in re.split(r"\.\s|\n\s*\n", docstring):
            if 4 <= len(words := text.split()) <= 16 and len(" ".join(words)) <= 100:
                found.add(" ".join(words))
    ordered = sorted(found)
    return [ordered[i] for i in np.random.default_rng(0).permutation(len(ordered))[:SENTENCES]]


def _token_vectors(texts: list[str]) -> Iterator[NDArray[np.float32]]:
    """For each text, from the shortest, so that batches need little padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"))
    encoded = sorted((list(text.ids) for text in tokenizer.compile().encode_batch(texts)), key=len)
    for start in range(0, len(encoded), BATCH):
        batch = encoded[start : start + BATCH]
        ids = np.array([tokens + [0] * (len(batch[-1]) - len(tokens)) for tokens in batch])
        inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
        for tokens, vectors in zip(batch, session.run(None, inputs)[0], strict=True):
            yield vectors[: len(tokens)]


def _embed() -> None:
    rng, sentences, tokens = np.random.default_rng(0), [], []
    for vectors in _token_vectors(_sentences()):
        sentences.append(vectors.mean(axis=0))
        tokens.extend(rng.permutation(vectors[1:-1])[:5].copy())  # Without the two markers.
    FOLDER.mkdir(exist_ok=True)
    for name, found, count in (("sentences", sentences, SENTENCES), ("tokens", tokens, TOKENS)):
        rows = np.stack([found[i] for i in rng.choice(len(found), count, replace=False)])
        np.save(FOLDER / f"{name}.npy", rows / np.linalg.norm(rows, axis=1, keepdims=True))


def embeddings(name: str) -> NDArray[np.float32]:
    """Unit rows of 384 features: of "sentences", or of "tokens" in their sentences."""
    if not (FOLDER / f"{name}.npy").exists():
        _embed()
    return np.load(FOLDER / f"{name}.npy")
