//! BOOST's hybrid scheduler: a short flow stays on one link, and a long one also takes what is left
//! on the others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use super::context::{Context, FlowId, FlowMap, IDLE, Path, Schedule};
use crate::class::Class;

const REASSIGNMENT: Duration = Duration::from_millis(100);
/// Flows that have sent more count as equals. Otherwise a new download would stop an old one until
/// it had caught up, and a long-lived session would never get a turn.
const LONG_FLOW: u64 = 1 << 20;
/// Each reassignment takes 1% off a flow's count of sent bytes, which halves it in 7 s. So new
/// flows cannot starve an old one.
const DECAY_DIVISOR: u64 = 100;
/// It also takes a fair share of the links off the count of each flow that is not a waiting stream. So a steady
/// flow below that share stays in front. The share is at least this, which is a call of 128 kbit/s.
const VOICE_BYTES: u64 = 1600;
/// A stream that still waits at this age may be a steady one that has fallen behind, so it gets that share too.
/// All such streams together get at most this part of the links, or short flows would lose their lead.
const OLD_STREAM: Duration = Duration::from_secs(2);
const OLD_STREAMS_DIVISOR: u64 = 4;

/// A flow with priority may queue this many packets on a full link, and they leave first.
const PRIORITY_SLOTS: u64 = 4;

/// Where a flow waits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Queue {
    Path(usize),
    /// It is replicated.
    Everywhere,
    Unassigned,
}

/// The smallest key goes first: flows with priority, and then those that have sent least.
type SortKey = (bool, u64, FlowId);

struct Flow {
    class: Class,
    queue: Queue,
    sent: u64,
    began: Instant,
    woken: Instant,
    is_waiting: bool,
    /// The slots that it has been given in this round.
    allotted: usize,
}

impl Flow {
    fn sort_key(&self, id: FlowId) -> SortKey {
        (!self.class.priority, self.sent, id)
    }
}

pub struct Boost {
    flows: FlowMap<Flow>,
    waiting: BTreeMap<Queue, BTreeSet<SortKey>>,
    /// How many flows each path has. The keys are the paths of the last assignment.
    assigned: BTreeMap<usize, usize>,
    unassigned: Vec<FlowId>,
    next_assignment: Instant,
}

/// The slots of one round: for each path, the flows in order.
type Slots = Vec<Vec<FlowId>>;

/// Shares out `flows` in proportion to CWND / SRTT, by the largest remainder.
fn quotas(paths: &[Path], flows: usize) -> Vec<usize> {
    let total: f64 = paths.iter().map(Path::rate).sum();
    let exact = |path: usize| flows as f64 * paths[path].rate() / total;
    let mut order: Vec<_> = (0..paths.len()).collect();
    let mut quotas: Vec<_> = order.iter().map(|path| exact(*path) as usize).collect();
    order.sort_by(|a, b| exact(*b).fract().total_cmp(&exact(*a).fract()));
    let left = flows.saturating_sub(quotas.iter().sum());
    order.iter().take(left).for_each(|path| quotas[*path] += 1);
    quotas
}

impl Boost {
    pub fn new(now: Instant, hasher: FixedState) -> Self {
        Self {
            flows: FlowMap::with_hasher(hasher),
            waiting: BTreeMap::new(),
            assigned: BTreeMap::new(),
            unassigned: Vec::new(),
            next_assignment: now,
        }
    }

    /// Phase 1, for all flows. Those that have sent least keep their link, if it has room for them.
    fn reassign(&mut self, now: Instant, context: &dyn Context) {
        self.next_assignment = now + REASSIGNMENT;
        (self.flows).retain(|id, flow| now - flow.woken <= IDLE || context.backlog(*id) > 0);
        let mut order: Vec<_> = self.flows.iter_mut().collect();
        order.sort_unstable_by_key(|(id, flow)| flow.sort_key(**id));
        let single_path = order.iter().filter(|(_, flow)| !flow.class.replicate);
        let count = single_path.count();
        let (paths, quotas) = (context.paths(), quotas(context.paths(), count));
        self.assigned = paths.iter().map(|path| (path.id, 0)).collect();
        self.waiting.clear();
        self.unassigned.clear();
        let backlogged = order
            .iter()
            .filter(|(id, _)| context.backlog(**id) > 0)
            .count();
        let capacity = paths.iter().map(Path::rate).sum::<f64>() * REASSIGNMENT.as_secs_f64();
        let fair_share = (capacity as u64 / (backlogged as u64).max(1)).max(VOICE_BYTES);
        let waits = |id: &FlowId| matches!(id, FlowId::Stream(_)) && context.backlog(*id) > 0;
        let is_old = |flow: &Flow| now >= flow.began + OLD_STREAM;
        let old = (order.iter()).filter(|(id, flow)| waits(id) && is_old(flow));
        let old_share = capacity as u64 / OLD_STREAMS_DIVISOR / (old.count() as u64).max(1);
        for (id, flow) in order {
            let exempt = match (waits(id), is_old(flow)) {
                (true, false) => 0,
                (true, true) => fair_share.min(old_share),
                (false, _) => fair_share,
            };
            flow.sent =
                (flow.sent.saturating_sub(exempt + flow.sent / DECAY_DIVISOR)).min(LONG_FLOW);
            if let Some(path) = (paths.iter()).position(|path| flow.queue == Queue::Path(path.id))
                && let Some(count) = self.assigned.get_mut(&paths[path].id)
                && *count < quotas[path]
            {
                *count += 1;
            } else if !flow.class.replicate {
                flow.queue = Queue::Unassigned;
                self.unassigned.push(*id);
                continue;
            }
            if flow.is_waiting {
                (self.waiting.entry(flow.queue).or_default()).insert(flow.sort_key(*id));
            }
        }
    }

    /// Phase 1, for the flows that have no link.
    fn assign(&mut self, paths: &[Path]) {
        let count = self.assigned.values().sum::<usize>() + self.unassigned.len();
        let mut unassigned = self.unassigned.drain(..);
        for (path, quota) in paths.iter().zip(quotas(paths, count)) {
            let assigned = self.assigned.entry(path.id).or_default();
            for id in unassigned.by_ref().take(quota.saturating_sub(*assigned)) {
                let Some(flow) = self.flows.get_mut(&id) else {
                    continue;
                };
                (*assigned, flow.queue) = (*assigned + 1, Queue::Path(path.id));
                if flow.is_waiting {
                    (self.waiting.entry(flow.queue).or_default()).insert(flow.sort_key(id));
                }
            }
        }
    }

    /// Gives the slot after those `taken` to the first flow in any of `queues` that can fill one.
    fn allot(
        &mut self,
        queues: &[Queue],
        path: &Path,
        taken: usize,
        context: &dyn Context,
    ) -> Option<FlowId> {
        loop {
            let fronts =
                (queues.iter()).filter_map(|at| Some((*self.waiting.get(at)?.first()?, at)));
            let ((is_ordinary, _, id), queue) = fronts.min()?;
            let extra = PRIORITY_SLOTS.saturating_sub(path.queued / path.slot);
            if taken as u64 >= path.free_slots().max(if is_ordinary { 0 } else { extra }) {
                return None;
            }
            let (set, flow) = (self.waiting.get_mut(queue)?, self.flows.get_mut(&id)?);
            set.pop_first();
            if flow.allotted < context.backlog(id) {
                flow.allotted += 1;
                flow.sent += path.slot;
                set.insert(flow.sort_key(id));
                return Some(id);
            }
            flow.is_waiting = false;
        }
    }

    fn allot_all(&mut self, context: &dyn Context) -> Slots {
        let paths = context.paths();
        let mut slots = vec![Vec::new(); paths.len()];
        let mut fill = |path: usize, queues: &[Queue]| {
            while let Some(id) = self.allot(queues, &paths[path], slots[path].len(), context) {
                slots[path].push(id);
            }
        };
        // Phase 2: each link's own flows.
        for (index, path) in paths.iter().enumerate() {
            fill(index, &[Queue::Path(path.id), Queue::Everywhere]);
        }
        // Phase 3: what is left goes to any flow, on the link with the lowest SRTT first.
        let all_queues: Vec<_> = paths.iter().map(|path| Queue::Path(path.id)).collect();
        let mut by_srtt: Vec<_> = (0..paths.len()).collect();
        by_srtt.sort_by_key(|path| paths[*path].srtt);
        by_srtt.into_iter().for_each(|path| fill(path, &all_queues));
        slots
    }

    /// Phase 4: fills the slots in the order in which they should arrive.
    fn fill_slots(&mut self, now: Instant, slots: Slots, context: &mut dyn Context) -> bool {
        let total_rate: f64 = context.paths().iter().map(Path::rate).sum();
        let mut order = Vec::new();
        for ((index, path), flows) in context.paths().iter().enumerate().zip(slots) {
            for (position, id) in flows.into_iter().enumerate() {
                // Within a round the paper fills equally quick links side by side.
                let wait = path.queued as f64 / path.rate()
                    + (position as u64 * path.slot) as f64 / total_rate;
                let arrival = path.srtt.as_secs_f64() / 2.0 + wait;
                order.push((arrival, index, id));
            }
        }
        order.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, path, id) in &order {
            let Some(flow) = self.flows.get_mut(id) else {
                continue;
            };
            flow.allotted -= 1;
            let slot = context.paths()[*path].slot;
            let bytes = context.send(*id, flow.class, *path, false) as u64;
            // Refund the part of the slot that a small packet did not use.
            if bytes < slot / 2 {
                let set = self.waiting.entry(flow.queue).or_default();
                let is_waiting = set.remove(&flow.sort_key(*id));
                flow.sent -= slot - bytes;
                set.extend(is_waiting.then(|| flow.sort_key(*id)));
            }
            // A slot may hold less than the flow had counted on.
            if flow.allotted == 0 && context.backlog(*id) > 0 {
                let class = flow.class;
                self.wake(now, *id, class);
            }
        }
        !order.is_empty()
    }
}

impl Schedule for Boost {
    fn wake(&mut self, now: Instant, id: FlowId, class: Class) {
        // A hub may hear of a flow's class after its first packets.
        if let Some(old) = self.flows.get(&id).filter(|flow| flow.class != class) {
            (self.waiting.entry(old.queue).or_default()).remove(&old.sort_key(id));
            self.unassigned.retain(|other| *other != id);
            self.flows.remove(&id);
        }
        let flow = self.flows.entry(id).or_insert_with(|| {
            self.unassigned.extend((!class.replicate).then_some(id));
            Flow {
                class,
                queue: match class.replicate {
                    true => Queue::Everywhere,
                    false => Queue::Unassigned,
                },
                sent: 0,
                began: now,
                woken: now,
                is_waiting: false,
                allotted: 0,
            }
        });
        flow.woken = now;
        if !std::mem::replace(&mut flow.is_waiting, true) && flow.queue != Queue::Unassigned {
            (self.waiting.entry(flow.queue).or_default()).insert(flow.sort_key(id));
        }
    }

    fn run(&mut self, now: Instant, context: &mut dyn Context) -> Option<Instant> {
        let paths = context.paths();
        let has_same_paths = paths.len() == self.assigned.len()
            && (paths.iter()).all(|path| self.assigned.contains_key(&path.id));
        if now >= self.next_assignment || !has_same_paths {
            self.reassign(now, context);
        }
        if !self.unassigned.is_empty() && !paths.is_empty() {
            self.assign(paths);
        }
        // A small packet leaves most of its slot for another round.
        loop {
            let slots = self.allot_all(context);
            if !self.fill_slots(now, slots, context) {
                return (!self.flows.is_empty()).then_some(self.next_assignment);
            }
        }
    }
}
