"""Why a model predicted a token, and why a head looked where it did, as exact sums of direct effects."""
