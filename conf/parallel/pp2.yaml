pipeline: 2
