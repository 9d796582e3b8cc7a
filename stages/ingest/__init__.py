"""From sources to shards of images and captions."""
