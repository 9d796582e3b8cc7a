"""Filters, cleans, deduplicates and splits datasets, by their index wherever that is enough."""

RULES = (
    *("rewrite", "rewrite_with", "min_image_size", "max_image_area", "max_aspect_ratio"),
    *("min_bytes", "where", "max_captions", "drop_file_names", "drop_boilerplate"),
    *("min_characters", "max_characters", "min_words", "max_words", "blocked_words", "language"),
    *("keep_if", "max_caption_repeats", "vocabulary", "min_score", "top_share"),
    *("decontaminate", "freeze_test", "dedup", "sample"),
)
"""The settings that can reject a sample, in order. Each is also the reason that it gives."""
