"""Watches a user's PyTorch script from inside its interpreter. It records and replays, and never judges.

A process runs the script in one of four roles:

- `baseline`: on one device, untouched. It shows the script's own data order, schedule and accumulation.
- `rank`: one of N devices, untouched. It writes what each step consumed to a tape.
- `replay`: on one device, fed the tapes of some ranks, joined, and set to their weights before each step.
- `life`: one of any number of devices, in a long run that has no tape. It shows saves, evaluations and restarts.
"""
