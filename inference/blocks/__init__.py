"""The updates of the sites, each variational step beside its Gibbs draw."""
