"""Finds each caption's image among all images, and each image's captions among all captions."""

import torch

from cluster.errors import Failure
from stages.evaluate.trial import Trial, nearest
from stages.images.sheet import COLUMNS, SHEET_SAMPLES

CUTOFFS = (1, 5, 10)


def retrieval(trial: Trial) -> dict[str, float]:
    """An image counts as found if any one of its captions is."""
    rows = trial.rows
    pairs = [
        (number, text) for number, row in enumerate(rows) for text in row.captions or [row.text]
    ]
    if not all(text for _, text in pairs):
        raise Failure("retrieval needs captions, and this dataset has images without any.")
    owners = torch.tensor([number for number, _ in pairs])
    texts = trial.embedder.texts([text for _, text in pairs])
    found_images = nearest(texts, trial.image_embeddings, max(CUTOFFS))
    found_texts = nearest(trial.image_embeddings, texts, max(CUTOFFS))
    hits = {
        "text_to_image": found_images == owners[:, None],
        "image_to_text": owners[found_texts] == torch.arange(len(rows))[:, None],
    }

    searches = range(0, len(pairs), -(-len(pairs) // (SHEET_SAMPLES // COLUMNS)))
    shown = [
        (
            rows[found],
            [f"{rank}. {'its own image' if found == pairs[query][0] else ''}", pairs[query][1]],
        )
        for query in searches
        for rank, found in enumerate(found_images[query, :COLUMNS].tolist(), 1)
    ]
    results, notes = zip(*shown, strict=True)
    trial.show("retrieval/searches.png", results, notes, [rows[pairs[n][0]] for n in searches])
    return {
        f"{direction}_r{cutoff}": hit[:, :cutoff].any(1).double().mean().item()
        for direction, hit in hits.items()
        for cutoff in CUTOFFS
    }
