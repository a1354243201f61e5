_target_: vlmx.reuse.reducers.RandomTokens
keep_share: 0.5  # of all the tokens, the first frame included
