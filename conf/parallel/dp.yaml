tensor: 1
