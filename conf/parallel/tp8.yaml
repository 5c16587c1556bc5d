tensor: 8
