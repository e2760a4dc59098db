"""`auto:budget=SHARE`: the shared gradient on a share of its bytes.

| File | Job |
|---|---|
| `basis.py` | Turns a parameter's gradient into coefficients, of which few are large |
| `schedule.py` | Decides which tiles of coefficients go at a step, and in how many bits |
| `tiles.py` | Turns tiles into bytes |
| `coded_sum.py` | Sums those over the nodes |
| `code.py` | Keeps what has not been sent yet, and learns the bases |
| `account.py` | Keeps the bytes within the budget |
| `rule.py` | One step, from top to bottom |
"""
