//! Serves flows by deficit round robin, new ones first as in fq_codel (RFC 8290). A
//! [`PathSelector`] picks each packet's path.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use super::balancer::{Assignment, Balancer};
use super::context::{Context, FlowId, FlowMap, IDLE, Path, Schedule};
use super::selectors::{LastPacket, PathSelector};
use super::stripe::Striping;
use crate::class::Class;

const QUANTUM: isize = 1500;
const REVIEW: Duration = Duration::from_millis(200);
/// How often to retry a flow that is held back so as not to overtake its last packet.
const RETRY: Duration = Duration::from_millis(2);

const PRIORITY: usize = 0;
const NEW: usize = 1;
const OLD: usize = 2;

struct Flow {
    class: Class,
    is_listed: bool,
    deficit: isize,
    woken: Instant,
    /// The path and the time of its last packet.
    last: Option<(usize, Instant)>,
    assignment: Assignment,
    striping: Striping,
    was_striped: bool,
}

pub struct FairQueue {
    selector: Box<dyn PathSelector>,
    balancer: Option<Balancer>,
    flows: FlowMap<Flow>,
    lists: [VecDeque<FlowId>; 3],
    reviewed: Instant,
}

enum Served {
    Finished,
    DeficitSpent,
    Blocked,
}

impl FairQueue {
    pub fn new(
        now: Instant,
        selector: Box<dyn PathSelector>,
        balancer: Option<Balancer>,
        hasher: FixedState,
    ) -> Self {
        Self {
            selector,
            balancer,
            flows: FlowMap::with_hasher(hasher),
            lists: Default::default(),
            reviewed: now,
        }
    }

    fn serve(&mut self, now: Instant, id: FlowId, context: &mut dyn Context) -> Served {
        let Some(flow) = self.flows.get_mut(&id) else {
            return Served::Finished;
        };
        loop {
            if flow.deficit <= 0 {
                flow.deficit += QUANTUM;
                return Served::DeficitSpent;
            }
            if context.backlog(id) == 0 {
                flow.is_listed = false;
                return Served::Finished;
            }
            let is_striped = flow.striping.is_on(now);
            // The first striped packet follows the others on their path, and the rest wait for it at the far end.
            let index = match is_striped && flow.was_striped {
                true => flow.striping.pick(now, context.paths()),
                false => pick(&*self.selector, now, flow, context.paths()),
            };
            if (is_striped || index.is_none()) && context.can_stripe() && !flow.class.replicate {
                flow.striping.note_backlog(now, context.backlog(id));
            }
            let Some(index) = index else {
                return Served::Blocked;
            };
            let path = context.paths()[index];
            let bytes = context.send(id, flow.class, index, is_striped);
            self.selector.on_sent(&path);
            flow.deficit -= bytes as isize;
            (flow.last, flow.was_striped) = (Some((path.id, now)), is_striped);
            // A striped or replicated flow uses every path, so it is assigned to none.
            if is_striped {
                flow.assignment = Assignment::default();
            } else if self.balancer.is_some() && !flow.class.replicate {
                flow.assignment.on_sent(path.id, bytes);
            }
        }
    }

    fn review(&mut self, now: Instant, context: &dyn Context) {
        self.flows.retain(|id, flow| {
            flow.assignment.is_waiting = context.backlog(*id) > 0;
            let last_sent = flow.last.map_or(flow.woken, |(_, at)| at);
            now - flow.woken.max(last_sent) <= IDLE || flow.assignment.is_waiting
        });
        for list in &mut self.lists {
            list.retain(|id| self.flows.contains_key(id));
        }
        if let Some(balancer) = &mut self.balancer {
            let assignments = self.flows.values_mut().map(|flow| &mut flow.assignment);
            balancer.review(self.reviewed..now, context.paths(), assignments.collect());
        }
        self.reviewed = now;
    }
}

fn pick(selector: &dyn PathSelector, now: Instant, flow: &Flow, paths: &[Path]) -> Option<usize> {
    let by_id = |path_id| paths.iter().find(|path| path.id == path_id);
    // A path that has gone has nothing left to overtake, as its packets were reinjected.
    let last = flow.last.filter(|_| !flow.class.replicate);
    let last = last.and_then(|(path_id, sent)| {
        let (srtt, age) = (by_id(path_id)?.srtt, now - sent);
        Some(LastPacket { path_id, srtt, age })
    });
    let assigned = flow.assignment.path.filter(|id| by_id(*id).is_some());
    let candidates = paths.iter().enumerate().filter(|(_, path)| {
        assigned.is_none_or(|path_id| path_id == path.id)
            && selector.has_room(path)
            && last.is_none_or(|last| selector.allows(path, last))
    });
    let best = candidates.min_by(|(_, a), (_, b)| {
        (selector.cost(a).total_cmp(&selector.cost(b))).then(a.srtt.cmp(&b.srtt))
    });
    best.map(|(index, _)| index)
}

impl Schedule for FairQueue {
    fn wake(&mut self, now: Instant, id: FlowId, class: Class) {
        let flow = self.flows.entry(id).or_insert_with(|| Flow {
            class,
            is_listed: false,
            deficit: 0,
            woken: now,
            last: None,
            assignment: Assignment::default(),
            striping: Striping::default(),
            was_striped: false,
        });
        // A flow that sends steadily must not count as new each time its queue empties.
        let is_new = now - flow.woken > REVIEW || flow.last.is_none();
        (flow.woken, flow.class) = (now, class);
        if !std::mem::replace(&mut flow.is_listed, true) {
            flow.deficit = QUANTUM;
            let ordinary = if is_new { NEW } else { OLD };
            self.lists[if class.priority { PRIORITY } else { ordinary }].push_back(id);
        }
    }

    fn run(&mut self, now: Instant, context: &mut dyn Context) -> Option<Instant> {
        if now >= self.reviewed + REVIEW {
            self.review(now, context);
        }
        let mut blocked = Vec::new();
        let has_room = |this: &Self, context: &dyn Context| {
            (context.paths().iter()).any(|path| this.selector.has_room(path))
        };
        while has_room(self, context)
            && let Some((list, id)) =
                (0..self.lists.len()).find_map(|list| Some((list, self.lists[list].pop_front()?)))
        {
            match self.serve(now, id, context) {
                Served::Finished => {}
                Served::DeficitSpent if list == PRIORITY => self.lists[list].push_back(id),
                Served::DeficitSpent => self.lists[OLD].push_back(id),
                Served::Blocked => blocked.push((list, id)),
            }
        }
        let is_held = !blocked.is_empty() && has_room(self, context);
        for (list, id) in blocked.into_iter().rev() {
            self.lists[list].push_front(id);
        }
        if let Some(balancer) = &self.balancer {
            balancer.probe(now, context);
        }
        match is_held {
            true => Some(now + RETRY),
            false => (!self.flows.is_empty()).then_some(self.reviewed + REVIEW),
        }
    }
}
