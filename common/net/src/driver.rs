use crate::XdpFeatures;

/// What decides whether XDP works on an interface.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Driver {
    /// Empty for a virtual interface.
    pub name: String,
    /// `None` where the kernel cannot say.
    pub features: Option<XdpFeatures>,
    pub queues: u32,
    /// One more than the highest number of an online CPU.
    pub cpus: u32,
}
