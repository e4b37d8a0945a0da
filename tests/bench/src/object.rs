//! A loaded BPF object, with its maps and programs by name.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use libbpf_rs::{Link, Map, MapCore, MapFlags, ObjectBuilder, ProgramMut};
use synrace_lab::Host;

use crate::topology::ifindex;

pub struct Object {
    loaded: libbpf_rs::Object,
    attachments: Vec<Link>,
}

impl Object {
    pub fn load(elf: &[u8]) -> Object {
        let opened = ObjectBuilder::default().open_memory(elf);
        Object {
            loaded: opened
                .and_then(|object| object.load())
                .expect("load the benchmark's BPF programs"),
            attachments: Vec::new(),
        }
    }

    pub fn program(&mut self, name: &str) -> ProgramMut<'_> {
        let found = self.loaded.progs_mut().find(|found| found.name() == name);
        found.unwrap_or_else(|| panic!("no program {name}"))
    }

    /// The program stays attached until this object is dropped.
    pub fn attach_xdp(&mut self, name: &str, host: &Host, interface: &str) {
        let index = ifindex(host, interface) as i32;
        let attached = host.enter(|| self.program(name).attach_xdp(index));
        self.attachments
            .push(attached.unwrap_or_else(|error| panic!("attach {name} to {interface}: {error}")));
    }

    pub fn map(&self, name: &str) -> Map<'_> {
        let found = self.loaded.maps().find(|found| found.name() == name);
        found.unwrap_or_else(|| panic!("no map {name}"))
    }

    /// Reads an element of an array map.
    pub fn get<T: Pod>(&self, map: &str, index: u32) -> T {
        let value = self.map(map).lookup(bytes_of(&index), MapFlags::ANY);
        pod_read_unaligned(&value.expect("read a map").expect("an index in range"))
    }

    pub fn set<T: Pod>(&self, map: &str, index: u32, value: &T) {
        self.map(map)
            .update(bytes_of(&index), bytes_of(value), MapFlags::ANY)
            .expect("write to a map");
    }
}
