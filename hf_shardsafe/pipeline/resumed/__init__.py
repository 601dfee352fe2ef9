"""The steps that a resume after a change puts into a pipeline. `checkpoint.continuing` says where each goes."""
