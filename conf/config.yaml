# Each default is written once, in the class that validates it. These files hold only what differs.
defaults:
  - _self_
  - algorithm: null
  - task: null
  - tuning: null  # the settings of one algorithm on one task; chosen from those two
  - parallel: null
