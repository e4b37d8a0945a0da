mod many_routes;
mod next_hops;
mod renumbering;
