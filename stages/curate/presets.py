"""Published filters, as settings. What needs a tagger or a safety model is left out."""

PRESETS: dict[str, dict[str, object]] = {
    # Gadre et al. 2023, the basic filter.
    "datacomp": {
        "min_image_size": 200,
        "max_aspect_ratio": 3,
        "min_words": 3,
        "min_characters": 6,
        "language": "en",
    },
    # Jia et al. 2021, section 3. Its bounds on the image are strict.
    "align": {
        "min_image_size": 201,
        "max_aspect_ratio": 2.99999,
        "max_captions": 1000,
        "min_words": 3,
        "max_words": 20,
        "max_caption_repeats": 10,
        "vocabulary": 100_000_000,
    },
    # Byeon et al. 2022.
    "coyo": {
        "min_bytes": 5 * 1024,
        "min_image_size": 200,
        "max_aspect_ratio": 3,
        "min_characters": 6,
        "max_characters": 1000,
        "min_words": 3,
        "max_words": 256,
        "language": "en",
        "max_caption_repeats": 10,
        "dedup": "pairs",
    },
}
