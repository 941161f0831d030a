"""Running a Pyro model over draws: deterministic sites, log likelihoods, predictions. Internal."""
