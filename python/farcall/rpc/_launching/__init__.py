"""The parts of `launch`: the job, what runs in each worker, and the launcher that watches them."""
