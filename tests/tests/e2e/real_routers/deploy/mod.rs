//! What a router's init and its network manager do to synrace. `tests/tests/deployed` has the real ones.

mod boot;
