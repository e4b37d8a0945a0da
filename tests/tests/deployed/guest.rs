//! A machine in QEMU that takes the place of one of the lab's hosts. Its network cards lead only to
//! that host's wires, and the tests reach it through a shell on a serial port.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread::{panicking, sleep};
use std::time::Duration;

use synrace_lab::{Host, Process, wait_for};
use tempfile::TempDir;

/// What the shell says when it starts, and what follows each command's output.
const READY: &str = "the guest is ready";
const ENDED: &str = "the command ended with ";

/// For a boot or a command. Only a guest that hangs gets this far.
const TIME_LIMIT: Duration = Duration::from_secs(900);

/// A kernel warning stops the guest. The second line saves time, and the third keeps a slow guest
/// from giving up on itself.
const KERNEL_FLAGS: &str = "quiet oops=panic panic_on_warn=1 net.ifnames=0 \
    norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests \
    no_timer_check systemd.default_timeout_start_sec=600 systemd.service_watchdogs=false";

/// An interface of the host, whose name the guest's card takes over, and QEMU's model of that card.
pub type Card = (&'static str, &'static str);

pub struct Guest {
    shell: UnixStream,
    monitor: UnixStream,
    qemu: Process,
    folder: TempDir,
}

fn setting(name: &str) -> String {
    std::env::var(name).expect("run this with `cargo xtask vm --deployed` or `--arm64`")
}

/// That of the guest's card number `index`.
pub fn mac(index: usize) -> String {
    format!("52:54:00:00:00:{index:02x}")
}

impl Guest {
    /// Debian with systemd. What it writes to its disk lasts until the test ends.
    pub fn debian(host: &Host, cards: &[Card]) -> Guest {
        let accelerator = setting("SYNRACE_GUEST_ACCELERATOR");
        let series = setting("SYNRACE_GUEST_KERNEL");
        let machine = format!(
            "qemu-system-x86_64 -accel {accelerator} -kernel vmlinuz-{series} \
             -initrd initrd-{series} -drive file=disk,format=raw,if=virtio,snapshot=on"
        );
        Guest::boot(host, cards, &machine, "console=ttyS0 root=/dev/vda rw")
    }

    /// Debian's kernel and libraries, with no init but the shell.
    pub fn arm64(host: &Host, cards: &[Card]) -> Guest {
        let machine =
            "qemu-system-aarch64 -machine virt -cpu cortex-a53 -kernel vmlinuz -initrd initrd";
        Guest::boot(host, cards, machine, "console=ttyAMA0")
    }

    fn boot(host: &Host, cards: &[Card], machine: &str, flags: &str) -> Guest {
        let folder = TempDir::new().unwrap();
        let (here, debs) = (folder.path().display(), setting("SYNRACE_GUEST_DEBS"));
        let mut words = machine.split_whitespace();
        let mut qemu = host.command("env");
        qemu.args(["--chdir", &setting("SYNRACE_GUEST")])
            .args(&mut words)
            .args("-nodefaults -display none -m 2G -device virtio-rng-pci".split(' '))
            .args(
                "-device virtio-serial-pci -device virtserialport,chardev=shell,name=shell"
                    .split(' '),
            )
            .args([
                "-chardev",
                &format!("socket,id=shell,path={here}/shell,server=on,wait=off"),
            ])
            .args([
                "-monitor",
                &format!("unix:{here}/monitor,server=on,wait=off"),
            ])
            .args(["-serial", &format!("file:{here}/console")])
            .args([
                "-virtfs",
                &format!("local,path={debs},mount_tag=debs,security_model=none,readonly=on"),
            ])
            .args(["-append", &format!("{KERNEL_FLAGS} {flags}")]);
        for (index, (name, model)) in cards.iter().enumerate() {
            hand_over(host, name);
            let tap = format!("tap,id=to-{name},ifname=tap-{name},script=no,downscript=no");
            let card = format!(
                "{model},id={name},netdev=to-{name},mac={},romfile=",
                mac(index)
            );
            qemu.args(["-netdev", &tap, "-device", &card]);
        }
        let mut qemu = Process::start(&mut qemu);
        let [shell, monitor] = ["shell", "monitor"].map(|name| {
            wait_for("QEMU to listen", || {
                assert!(qemu.is_running(), "QEMU has ended: {}", qemu.stderr());
                UnixStream::connect(folder.path().join(name)).ok()
            })
        });
        shell.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        let guest = Guest {
            shell,
            monitor,
            qemu,
            folder,
        };
        guest.read_until(READY).expect("the guest boots");
        guest.run("mount -t 9p -o ro,trans=virtio,msize=512000 debs /mnt");
        guest
    }

    /// Returns what came before `mark`, and the rest of its line.
    fn read_until(&self, mark: &str) -> Option<(String, String)> {
        let mut text = String::new();
        for line in BufReader::new(&self.shell).split(b'\n') {
            text += &(String::from_utf8_lossy(&line.ok()?) + "\n");
            if let Some((before, rest)) = text.split_once(mark) {
                return Some((before.into(), rest.trim().into()));
            }
        }
        None
    }

    fn send(&self, script: &str) {
        let script = script.replace('\'', r"'\''");
        let line = format!("sh -ec '{script}' </dev/null; echo {ENDED}$?\n");
        // If the guest is gone, the reading of its answer says so.
        let _ = (&self.shell).write_all(line.as_bytes());
    }

    /// Runs a shell script. Either way, it returns both of the script's outputs.
    #[track_caller]
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        eprintln!(
            "guest$ {}",
            script.trim().lines().next().unwrap_or_default()
        );
        self.send(script);
        match self.read_until(ENDED) {
            Some((output, status)) if status == "0" => Ok(output),
            Some((output, _)) => Err(output),
            None => panic!("the guest hangs in `{script}`"),
        }
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        match self.try_run(script) {
            Ok(output) => output,
            Err(output) => panic!("`{script}` failed in the guest:\n{output}"),
        }
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        self.run(&format!(
            "mkdir -p $(dirname {path}); cat >{path} <<'END'\n{text}\nEND"
        ));
    }

    /// Returns once the shell is back, which is early in the boot.
    pub fn reboot(&self) {
        self.send("systemctl reboot");
        self.read_until(READY).expect("the guest boots again");
    }

    /// Plugs the card's cable in, or pulls it.
    pub fn set_carrier(&self, card: &str, is_on: bool) {
        let state = if is_on { "on" } else { "off" };
        writeln!(&self.monitor, "set_link {card} {state}").unwrap();
    }
}

/// Makes the host a mere cable from its interface `name` to a TAP device.
fn hand_over(host: &Host, name: &str) {
    for scope in ["all", "default"] {
        host.set_sysctl(&format!("net.ipv6.conf.{scope}.disable_ipv6"), 1);
    }
    host.ip(&format!(
        "address flush dev {name}\ntuntap add tap-{name} mode tap\n\
         link add via-{name} up type bridge mcast_snooping 0\n\
         link set tap-{name} master via-{name} up\nlink set {name} master via-{name}\n"
    ));
}

impl Drop for Guest {
    fn drop(&mut self) {
        if !panicking() {
            return;
        }
        let console = fs::read(self.folder.path().join("console")).unwrap_or_default();
        let _ = self.shell.set_read_timeout(Some(TIME_LIMIT / 10));
        self.send("set +e; journalctl -b -n 100 -o short-monotonic; synrace status; ip rule; ip route show table all");
        let (report, _) = self.read_until(ENDED).unwrap_or_default();
        let console = String::from_utf8_lossy(&console);
        eprintln!("--- guest ---\n{}{console}\n{report}", self.qemu.stderr());
        if std::env::var_os("SYNRACE_KEEP_GUEST").is_some() {
            let _ = self.shell.shutdown(Shutdown::Both);
            let socket = self.folder.path().join("shell");
            // Past the test harness, which would hold it back.
            let _ = writeln!(
                std::io::stderr(),
                "the guest's shell is at {}",
                socket.display()
            );
            sleep(TIME_LIMIT);
        }
    }
}
