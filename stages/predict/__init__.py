"""A model at work: the same answers for the command, the stage and a served model."""
