//! Takes one class of packets through a base chain and the chains that it jumps to.

use std::borrow::Cow;
use std::collections::HashMap;

use super::packets::{Known, Packets, Passing, Scope};
use crate::ruleset::steps::{CONTENT, Keys, Step, Test, Verdict};
use crate::ruleset::{Chain, Rule};

/// The kernel allows no deeper nesting of jumps, and no loop.
const DEEPEST: usize = 64;

/// The firewall has too many paths to follow them all.
pub struct TooLarge;

/// A rule that needs every packet of some flows.
pub struct Finding<'a> {
    pub chain: &'a Chain,
    pub rule: &'a Rule,
    pub why: &'a str,
    pub scope: Scope,
    /// Tests on the way there that have yet to narrow the scope, as their sets were not read.
    pub unread: Vec<&'a Test>,
}

pub struct Walk<'a, 'b> {
    pub packets: Packets<'a>,
    /// By table and name.
    pub chains: &'b HashMap<(&'a str, &'a str), &'a Chain>,
    pub has_qdiscs: bool,
    pub rules_left: &'b mut usize,
    pub findings: Vec<Finding<'a>>,
    /// The flows that `notrack` may apply to.
    pub untracked: Option<Scope>,
    /// After so many findings, a packet may have been accepted.
    pub survived: usize,
    pub unread: Vec<&'a Test>,
}

/// Where the packets that came to a rule go from there.
#[derive(Default)]
struct Onward {
    to_next_rule: Option<Scope>,
    to_caller: Option<Scope>,
}

impl<'a> Walk<'a, '_> {
    pub fn enter(&mut self, chain: &'a Chain, scope: Scope) -> Result<(), TooLarge> {
        let start = self.findings.len();
        self.follow(chain, scope, 0)?;
        if chain.base.is_some_and(|base| base.drops_the_rest) {
            self.forget_since(start);
        }
        Ok(())
    }

    /// A flow whose every packet is dropped is never established, so a limit on its log lines
    /// needs nothing of us.
    fn forget_since(&mut self, start: usize) {
        self.findings.truncate(start.max(self.survived));
    }

    /// Returns the flows that may come back to the caller.
    fn follow(
        &mut self,
        chain: &'a Chain,
        scope: Scope,
        depth: usize,
    ) -> Result<Option<Scope>, TooLarge> {
        let (start, mut left, mut returned) = (self.findings.len(), Some(scope), None);
        for rule in chain.rules.iter().filter(|rule| !rule.is_for_router) {
            let Some(scope) = left.take() else { break };
            let rules_left = self.rules_left.checked_sub(1);
            *self.rules_left = rules_left.filter(|_| depth < DEEPEST).ok_or(TooLarge)?;
            let unread = self.unread.len();
            let onward = self.apply(chain, rule, scope, depth)?;
            self.unread.truncate(unread);
            (left, returned) = (onward.to_next_rule, Scope::join(returned, onward.to_caller));
        }
        let returned = Scope::join(returned, left);
        if returned.is_none() {
            self.forget_since(start);
        }
        Ok(returned)
    }

    fn apply(
        &mut self,
        chain: &'a Chain,
        rule: &'a Rule,
        scope: Scope,
        depth: usize,
    ) -> Result<Onward, TooLarge> {
        let start = self.findings.len();
        let mut cases = Vec::new();
        let mut passing = Passing {
            scope: Cow::Borrowed(&scope),
            is_exact: true,
            varies: false,
        };
        let mut why = None;
        for step in &rule.steps {
            match step {
                Step::Reads(operand) => {
                    passing.varies |= matches!(self.packets.know(operand), Known::Varies);
                }
                Step::Test(test) => match self.test(test, passing) {
                    Some(narrower) => passing = narrower,
                    None => return Ok(Onward::unchanged(scope)),
                },
                Step::TestOfFlow => passing.is_exact = false,
                Step::TestOfPacket(text) => (passing.varies, why) = (true, Some(text.as_str())),
                Step::Logs => self.note(chain, rule, "logs packets", &passing),
                Step::Acts(text) => {
                    self.note(chain, rule, text, &passing);
                    // A queue, for one, may accept the packet.
                    self.survived = self.findings.len();
                }
                Step::Classifies if self.has_qdiscs => {
                    self.note(
                        chain,
                        rule,
                        "marks packets, which a qdisc may sort by",
                        &passing,
                    );
                }
                Step::Classifies => {}
                Step::Untracks => {
                    let more = passing.scope.clone().into_owned();
                    self.untracked = Scope::join(self.untracked.take(), Some(more));
                }
                Step::Verdict(Verdict::Continue) => return Ok(Onward::unchanged(scope)),
                Step::Verdict(verdict) => cases.push((passing.clone(), verdict)),
                Step::VerdictMap(map) => cases.extend(map.iter().filter_map(|(test, verdict)| {
                    Some((self.test(test, passing.clone())?, verdict))
                })),
            }
        }
        passing.varies |= cases.iter().any(|(case, _)| case.varies);
        if passing.varies {
            self.note(chain, rule, why.unwrap_or(CONTENT), &passing);
        } else if matches!(cases[..], [(_, Verdict::Drop)]) {
            self.forget_since(start);
        }
        let (mut passed_by, mut onward) = (Some(scope.clone()), Onward::default());
        for (case, verdict) in cases {
            if case.is_exact && !case.varies {
                passed_by = passed_by.and_then(|scope| scope.without(&case.scope));
            }
            self.carry_out(chain, verdict, case.scope.into_owned(), depth, &mut onward)?;
        }
        onward.to_next_rule = Scope::join(onward.to_next_rule, passed_by);
        Ok(onward)
    }

    fn carry_out(
        &mut self,
        chain: &'a Chain,
        verdict: &'a Verdict,
        scope: Scope,
        depth: usize,
        onward: &mut Onward,
    ) -> Result<(), TooLarge> {
        let going_on = match verdict {
            Verdict::Drop => None,
            Verdict::Accept => {
                self.survived = self.findings.len();
                None
            }
            Verdict::Continue | Verdict::Return => Some(scope),
            Verdict::Jump(name) | Verdict::Goto(name) => {
                match self.chains.get(&(&*chain.table, &**name)) {
                    Some(target) => self.follow(target, scope, depth + 1)?,
                    None => Some(scope),
                }
            }
        };
        let place = match verdict {
            Verdict::Return | Verdict::Goto(_) => &mut onward.to_caller,
            _ => &mut onward.to_next_rule,
        };
        *place = Scope::join(place.take(), going_on);
        Ok(())
    }

    fn test<'s>(&mut self, test: &'a Test, mut passing: Passing<'s>) -> Option<Passing<'s>> {
        match &test.keys {
            Keys::Listed(keys) => self.packets.test(test, keys, passing),
            Keys::Set(_) => {
                self.unread.push(test);
                passing.is_exact = false;
                Some(passing)
            }
        }
    }

    fn note(&mut self, chain: &'a Chain, rule: &'a Rule, why: &'a str, passing: &Passing) {
        self.findings.push(Finding {
            chain,
            rule,
            why,
            scope: passing.scope.clone().into_owned(),
            unread: self.unread.clone(),
        });
    }
}

impl Onward {
    fn unchanged(scope: Scope) -> Self {
        Self {
            to_next_rule: Some(scope),
            to_caller: None,
        }
    }
}
