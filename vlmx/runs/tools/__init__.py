"""Work on runs other than running them: merging, scoring again, estimating."""
