# Turn towards a drifting bar
name: fixation
