//! What the systemd units in `packaging/` keep from synrace. They run it as root, but hide some
//! folders, and take away the capabilities that let root ignore a file's permissions.

use std::io::ErrorKind;
use std::path::{self, Path};
use std::{env, fs, io, thread};

use nix::unistd::{AccessFlags, eaccess};

const HIDDEN: [(&str, &str); 5] = [
    ("/home", "ProtectHome"),
    ("/root", "ProtectHome"),
    ("/run/user", "ProtectHome"),
    ("/tmp", "PrivateTmp"),
    ("/var/tmp", "PrivateTmp"),
];

const WRITABLE: [&str; 3] = ["/var/log/synrace", "/var/lib/synrace", "/run/synrace"];

pub fn is_writable(file: &Path) -> bool {
    WRITABLE.iter().any(|folder| file.starts_with(folder))
}

/// Why the service could not read `file`, and the cure. This process must be root.
pub fn obstacle(file: &Path) -> Option<String> {
    let named = path::absolute(file).ok()?;
    let real = fs::canonicalize(file).unwrap_or_else(|_| named.clone());
    let paths = [named.as_path(), real.as_path()];
    if let Some((folder, setting)) =
        (HIDDEN.iter()).find(|(folder, _)| paths.iter().any(|path| path.starts_with(folder)))
    {
        return Some(format!(
            "the service's {setting} hides {folder}, so move the file to /etc/synrace"
        ));
    }
    // Capabilities belong to a thread, so this one can give them up for good.
    thread::scope(|scope| {
        let look = || {
            give_up_capabilities().ok()?;
            paths.into_iter().find_map(closed_to_root)
        };
        let looking = thread::Builder::new().spawn_scoped(scope, look).ok()?;
        looking.join().ok()?
    })
}

/// For a failure to read `file`: the sandbox's part in it, if this process is a service.
pub fn blame(file: &Path, error: &io::Error) -> Option<String> {
    let fits = [ErrorKind::NotFound, ErrorKind::PermissionDenied].contains(&error.kind());
    (fits && env::var_os("INVOCATION_ID").is_some()).then(|| obstacle(file))?
}

fn closed_to_root(file: &Path) -> Option<String> {
    let needed = |path: &Path| match path == file {
        true => AccessFlags::R_OK,
        false => AccessFlags::X_OK,
    };
    let is_closed = |path: &&Path| eaccess(*path, needed(path)) == Err(nix::Error::EACCES);
    // All that is below a closed folder is closed too.
    let closed = file.ancestors().filter(is_closed).last()?;
    let mode = if closed == file { "u+r" } else { "u+x" };
    Some(format!(
        "the service is root without the right to ignore permissions, so run `chown root \
         {closed:?}` and `chmod {mode}` on it, or move the file to /etc/synrace"
    ))
}

fn give_up_capabilities() -> nix::Result<()> {
    const LINUX_CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    let (mut this_thread, none) = ([LINUX_CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: the arrays are the header and the two records of this version, and outlive the call.
    let done = unsafe { libc::syscall(libc::SYS_capset, this_thread.as_mut_ptr(), none.as_ptr()) };
    nix::Error::result(done).map(drop)
}
