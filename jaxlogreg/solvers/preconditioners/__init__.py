"""Approximations to the Hessian that are cheap to invert. They shape steps and estimate the gap."""
