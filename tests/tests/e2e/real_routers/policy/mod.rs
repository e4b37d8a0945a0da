mod early_drops;
mod helpers;
mod ip_rules;
mod reverse_path;
mod services;
