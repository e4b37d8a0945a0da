//! Lets a BPF object load on a kernel that has no BTF of its own.
//!
//! To see that a global function takes the packet, the verifier compares the argument's type with
//! one in the kernel's BTF. Since Linux 6.8 it also accepts a `void *` with the tag `arg:ctx`, which
//! needs no comparison. Older kernels refuse that, so the source cannot say it, and the object's
//! types are rewritten here. The instructions stay as they are.

use anyhow::{Context, Result};
use object::elf::{FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use object::{NativeEndian, U64, pod};

const CONTEXTS: [&[u8]; 2] = [b"__sk_buff\0", b"xdp_md\0"];
const TAG: &[u8] = b"arg:ctx\0";

// From <linux/btf.h>.
const INT: u32 = 1;
const PTR: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
const VAR: u32 = 14;
const DATASEC: u32 = 15;
const DECL_TAG: u32 = 17;
const ENUM64: u32 = 19;
const FUNC_GLOBAL: usize = 1;
const VOID: u32 = 0;

/// Returns a copy of `elf` with a new `.BTF` section at its end.
pub fn add(elf: &[u8]) -> Result<Vec<u8>> {
    let file = FileHeader64::<NativeEndian>::parse(elf)?;
    let sections = file.sections(NativeEndian, elf)?;
    let (index, section) =
        (sections.section_by_name(NativeEndian, b".BTF")).context("the datapath has no BTF")?;
    let mut btf = Btf::parse(section.data(NativeEndian, elf)?).context("its BTF is damaged")?;
    btf.tag_contexts();
    let (btf, start) = (btf.to_bytes(), elf.len().next_multiple_of(8));
    let moved = SectionHeader64 {
        sh_offset: U64::new(NativeEndian, start as u64),
        sh_size: U64::new(NativeEndian, btf.len() as u64),
        ..*section
    };
    let header_at = file.e_shoff(NativeEndian) as usize + index.0 * size_of_val(section);
    let mut copy = [elf, &vec![0; start - elf.len()], &btf].concat();
    copy[header_at..][..size_of_val(section)].copy_from_slice(pod::bytes_of(&moved));
    Ok(copy)
}

/// Its name, its kind and count, its size or the type that it refers to, and then its members.
struct Type(Vec<u32>);

impl Type {
    fn kind(&self) -> u32 {
        self.0[1] >> 24 & 0x1f
    }

    /// For a function, this is its linkage.
    fn count(&self) -> usize {
        self.0[1] as usize & 0xffff
    }

    fn target(&self) -> u32 {
        self.0[2]
    }

    fn member_words(&self) -> usize {
        match self.kind() {
            INT | VAR | DECL_TAG => 1,
            ARRAY => 3,
            ENUM | FUNC_PROTO => 2 * self.count(),
            STRUCT | UNION | DATASEC | ENUM64 => 3 * self.count(),
            _ => 0,
        }
    }
}

struct Btf {
    magic_and_version: u32,
    /// The first has the id 1.
    types: Vec<Type>,
    names: Vec<u8>,
}

impl Btf {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let header: [u32; 6] = bytemuck::pod_read_unaligned(bytes.get(..24)?);
        let [_, body_at, types_at, types_size, names_at, names_size] = header.map(|n| n as usize);
        let part = |at, size| bytes.get(body_at + at..)?.get(..size);
        let words = part(types_at, types_size)?.chunks_exact(4);
        let words: Vec<u32> = words.map(bytemuck::pod_read_unaligned).collect();
        let (mut rest, mut types) = (&words[..], Vec::new());
        while !rest.is_empty() {
            let mut next = Type(rest.split_off(..3)?.to_vec());
            next.0.extend(rest.split_off(..next.member_words())?);
            types.push(next);
        }
        Some(Self {
            magic_and_version: header[0],
            types,
            names: part(names_at, names_size)?.to_vec(),
        })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let types: Vec<u32> = self.types.iter().flat_map(|one| &one.0).copied().collect();
        let (types_size, names_size) = (4 * types.len() as u32, self.names.len() as u32);
        let magic = self.magic_and_version;
        let header = [magic, 24, 0, types_size, types_size, names_size];
        let words = [&header[..], &types].concat();
        [bytemuck::cast_slice(&words), &self.names[..]].concat()
    }

    /// Looks through typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<&Type> {
        let found = self.types.get(id.checked_sub(1)? as usize)?;
        match found.kind() {
            TYPEDEF..=RESTRICT => self.resolve(found.target()),
            _ => Some(found),
        }
    }

    fn points_to_context(&self, id: u32) -> bool {
        let pointer = self.resolve(id).filter(|pointer| pointer.kind() == PTR);
        let target = pointer.and_then(|pointer| self.resolve(pointer.target()));
        let name = target.and_then(|target| self.names.get(target.0[0] as usize..));
        name.is_some_and(|name| CONTEXTS.iter().any(|context| name.starts_with(context)))
    }

    fn tag_contexts(&mut self) {
        let (mut tags, name) = (Vec::new(), self.names.len() as u32);
        for (id, function) in (1..).zip(&self.types) {
            if (function.kind(), function.count()) == (FUNC, FUNC_GLOBAL)
                && let Some(prototype) = self.resolve(function.target())
            {
                let arguments = (0..).zip(prototype.0[3..].chunks_exact(2));
                let contexts = arguments.filter(|(_, named)| self.points_to_context(named[1]));
                tags.extend(contexts.map(|(place, _)| Type(vec![name, DECL_TAG << 24, id, place])));
            }
        }
        for index in 0..self.types.len() {
            if self.types[index].kind() == PTR && self.points_to_context(index as u32 + 1) {
                self.types[index].0[2] = VOID;
            }
        }
        self.types.extend(tags);
        self.names.extend(TAG);
    }
}

#[cfg(test)]
mod tests {
    use object::{Object, ObjectSection};

    use super::*;

    fn btf_of(elf: &[u8]) -> Btf {
        let file = object::File::parse(elf).unwrap();
        Btf::parse(file.section_by_name(".BTF").unwrap().data().unwrap()).unwrap()
    }

    #[test]
    fn each_context_becomes_a_tagged_pointer_to_void() {
        let plain = btf_of(synrace_ebpf::OBJECT);
        let tagged = btf_of(&add(synrace_ebpf::OBJECT).unwrap());
        assert!(!(1..=tagged.types.len() as u32).any(|id| tagged.points_to_context(id)));
        let tags = &tagged.types[plain.types.len()..];
        let is_on_inbound = |tag: &Type| {
            let function = tagged.resolve(tag.target()).unwrap();
            tagged.names[function.0[0] as usize..].starts_with(b"inbound\0") && tag.0[3] == 0
        };
        assert!(tags.iter().any(is_on_inbound));
        assert!(
            tags.iter()
                .all(|tag| &tagged.names[tag.0[0] as usize..] == TAG)
        );
    }
}
