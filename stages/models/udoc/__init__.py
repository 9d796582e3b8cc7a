"""UDoc (Gu et al. 2021): a page as its regions, each a sentence, a box and a look."""
