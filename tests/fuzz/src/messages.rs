//! Turns an input into netlink messages. Their attributes nest five deep, each with its length, so
//! nearly every change to the raw bytes would end at the first check. An input therefore describes the
//! attributes and the lengths are worked out, except where it asks for raw bytes.

const NEW_RULE: u16 = 10 << 8 | 6;
const NEW_SET: u16 = 10 << 8 | 9;
const NEW_SET_ELEMENTS: u16 = 10 << 8 | 12;
const NESTED: u16 = 1 << 15;
const DEEPEST: u8 = 3;

/// inet, ip, ip6 and netdev.
const FAMILIES: [u8; 4] = [1, 2, 10, 5];

/// Names of expressions, of iptables' extensions, and of sets, chains and interfaces.
const WORDS: &str = "bitwise byteorder cmp connlimit counter ct dup dynset exthdr fib flow_offload fwd \
    hash immediate last limit log lookup masq match meta nat notrack numgen objref osf payload queue \
    quota range redir reject rt socket synproxy target tproxy xfrm \
    addrtype comment connbytes conntrack hashlimit mark multiport nfacct recent rpfilter state string tcp udp \
    CT LOG MARK MASQUERADE NETMAP NFQUEUE NOTRACK REJECT SNAT TCPMSS __set0 chain wan1";

/// Reads as zeroes once it has ended.
pub struct Sketch<'a> {
    input: &'a [u8],
    family: u8,
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let header = [4 + value.len() as u16, kind].map(u16::to_ne_bytes);
    let mut bytes = [header.as_flattened(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn step(name: &[u8], data: &[u8]) -> Vec<u8> {
    let parts = [attribute(1, name), attribute(2 | NESTED, data)];
    attribute(1 | NESTED, &parts.concat())
}

impl<'a> Sketch<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        let mut sketch = Self { input, family: 0 };
        sketch.family = FAMILIES[usize::from(sketch.byte()) % FAMILIES.len()];
        sketch
    }

    fn byte(&mut self) -> u8 {
        self.input.split_off_first().copied().unwrap_or(0)
    }

    fn bytes(&mut self, count: u8) -> Vec<u8> {
        (0..count).map(|_| self.byte()).collect()
    }

    fn some_bytes(&mut self) -> Vec<u8> {
        let count = self.byte() % 49;
        self.bytes(count)
    }

    fn several(&mut self, most: u8, mut one: impl FnMut(&mut Self) -> Vec<u8>) -> Vec<Vec<u8>> {
        (0..self.byte() % (most + 1)).map(|_| one(self)).collect()
    }

    /// One that is not in the list is spelled out, which libFuzzer learns from comparisons.
    fn word(&mut self) -> Vec<u8> {
        let listed = WORDS.split(' ').nth((self.byte() % 80).into());
        let mut word = listed.map_or_else(|| self.some_bytes(), |word| word.into());
        word.push(0);
        word
    }

    fn verdict(&mut self) -> Vec<u8> {
        let code = 1 - i32::from(self.byte() % 8);
        [attribute(1, &code.to_be_bytes()), attribute(2, b"chain\0")].concat()
    }

    fn attributes(&mut self, depth: u8) -> Vec<u8> {
        let one = |sketch: &mut Self| {
            let choice = sketch.byte();
            let (kind, form) = (u16::from(choice % 16), choice / 16);
            match form {
                0..4 => attribute(kind, &[0, 0, 0, sketch.byte()]),
                4 => attribute(kind, &sketch.bytes(4)),
                5 | 6 => attribute(kind, &sketch.word()),
                // How nftables wraps a constant, and a verdict.
                7..10 => attribute(kind | NESTED, &attribute(1, &sketch.some_bytes())),
                10 | 11 => attribute(kind | NESTED, &attribute(2 | NESTED, &sketch.verdict())),
                // The settings of iptables' conntrack match have their flags near the end.
                12 => attribute(kind, &[vec![0; 144], sketch.bytes(12)].concat()),
                13 | 14 if depth < DEEPEST => {
                    attribute(kind | NESTED, &sketch.attributes(depth + 1))
                }
                _ => attribute(kind, &sketch.some_bytes()),
            }
        };
        self.several(7, one).concat()
    }

    /// A set, its elements and a rule, whose attributes are the rest of the input.
    pub fn raw_dump(&mut self) -> Option<Vec<u8>> {
        (self.byte() % 8 == 7).then(|| {
            let mut dump = Vec::new();
            for kind in [NEW_SET, NEW_SET_ELEMENTS] {
                let attributes = self.some_bytes();
                dump.extend(self.message(kind, &attributes));
            }
            [dump, self.message(NEW_RULE, self.input)].concat()
        })
    }

    pub fn steps(&mut self) -> Vec<Vec<u8>> {
        self.several(7, |sketch| {
            let (name, count) = (sketch.word(), u16::from(sketch.byte()));
            // Most expressions begin with a few small numbers, or else with a name.
            let mut data = Vec::new();
            for kind in 1..=count % 5 {
                data.extend(match kind == 1 && count >= 128 {
                    true => attribute(kind, &sketch.word()),
                    false => attribute(kind, &[0, 0, 0, sketch.byte() % 32]),
                });
            }
            step(&name, &[data, sketch.attributes(0)].concat())
        })
    }

    pub fn comment(&mut self) -> Vec<u8> {
        self.some_bytes()
    }

    pub fn counter(&mut self) -> Vec<u8> {
        step(b"counter\0", &attribute(2, &self.bytes(8)))
    }

    pub fn rule(&self, chain: &str, steps: &[Vec<u8>], comment: &[u8]) -> Vec<u8> {
        let attributes = [
            attribute(2, &[chain.as_bytes(), b"\0"].concat()),
            attribute(4 | NESTED, &steps.concat()),
            attribute(7, comment),
        ];
        self.message(NEW_RULE, &attributes.concat())
    }

    /// In the base chain, and in one that it can jump to.
    pub fn more_rules(&mut self, comment: &[u8]) -> Vec<u8> {
        let one = |sketch: &mut Self| {
            let chain = ["forward", "chain"][usize::from(sketch.byte() % 2)];
            let steps = [sketch.steps(), vec![sketch.counter()]].concat();
            sketch.rule(chain, &steps, comment)
        };
        self.several(2, one).concat()
    }

    /// An anonymous set and a named one, and the elements of both.
    pub fn sets(&mut self) -> Vec<u8> {
        let mut dump = Vec::new();
        for name in [&b"__set0\0"[..], b"chain\0"] {
            let [flags, key_length] = [3, 5].map(|kind| attribute(kind, &[0, 0, 0, self.byte()]));
            let attributes = [attribute(2, name), flags, key_length, self.attributes(0)];
            dump.extend(self.message(NEW_SET, &attributes.concat()));
        }
        let list = self.several(5, |sketch| attribute(1 | NESTED, &sketch.attributes(0)));
        let list = attribute(3 | NESTED, &list.concat());
        [dump, self.message(NEW_SET_ELEMENTS, &list)].concat()
    }

    fn message(&self, kind: u16, attributes: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; 20];
        bytes.extend(attributes);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let length = bytes.len() as u32;
        bytes[..4].copy_from_slice(&length.to_ne_bytes());
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[16] = self.family;
        bytes
    }
}
