mod helpers;
mod ip_rules;
mod reverse_path;
mod services;
