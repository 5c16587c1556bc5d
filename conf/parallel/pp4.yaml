pipeline: 4
