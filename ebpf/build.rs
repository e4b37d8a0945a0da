//! Compiles the datapath with clang.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    compile("synrace");
    compile("probes");
}

fn compile(name: &str) {
    let cargo = |name| env::var(name).expect("cargo sets this for build scripts");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".to_owned());
    let target = match cargo("CARGO_CFG_TARGET_ENDIAN").as_str() {
        "big" => "bpfeb",
        _ => "bpfel",
    };
    let compiled = Command::new(&clang)
        .args(["-target", target, "-mcpu=v3", "-O2", "-g"])
        .args(["-Wall", "-Wextra", "-Ibpf", "-fdebug-compilation-dir=."])
        // Linux 6.1 rejects a loop whose last block falls through into its first.
        .args(["-mllvm", "-disable-block-placement"])
        // Debian keeps <asm/types.h> in a folder that the BPF target does not search.
        .arg(format!("-I/usr/include/{}-linux-gnu", env::consts::ARCH))
        .args(["-c", &format!("bpf/{name}.bpf.c"), "-o"])
        .arg(PathBuf::from(cargo("OUT_DIR")).join(format!("{name}.bpf.o")))
        .status();
    let cure = "on Debian or Ubuntu, run `apt install clang libbpf-dev`";
    match compiled {
        Ok(status) if status.success() => {}
        Ok(_) => {
            println!("cargo::error=the datapath did not compile; if a header is missing {cure}")
        }
        Err(error) => println!("cargo::error=cannot run {clang} ({error}); {cure}"),
    }
}
