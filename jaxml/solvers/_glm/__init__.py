"""The engine of linear models: any `Design`, `Family` and `Penalty`, on NumPy or on JAX.

`exact` is the entry. `routes` sends a batch of fits down `gram`, `leave_one_out` or `lockstep`,
and whatever fails the check in `optimality` to `single`.
"""
