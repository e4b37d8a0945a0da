//! The event loop that a router or a hub runs in, and the channel for commands to it.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Events, Poll, Registry, Token, Waker};
use ring::rand::{SystemRandom, generate};
use tracing::warn;

/// Each kind of descriptor has a range of tokens.
const WAKER: Token = Token(0);
pub const DEVICES: usize = 1;
pub const TERMINATOR: usize = 8;
pub const LISTENER: usize = 9;
pub const SOCKETS: usize = 16;
pub const RELAYS: usize = 1 << 24;
/// A router has all the ranges again for each further hub, this far apart.
pub const TOKENS_OF_A_HUB: usize = 1 << (usize::BITS - 3);

const NICENESS: i32 = -10;

/// Longer than a stall of the machine, and shorter than `status` waits.
const REPLY_TIMEOUT: Duration = Duration::from_secs(4);

pub trait Task: 'static {
    fn on_event(&mut self, event: &Event);
    /// Returns when to call it again, at the latest.
    fn tick(&mut self) -> io::Result<Instant>;
    fn stop(&mut self);
}

/// `None` ends the thread.
type Command<W> = Option<Box<dyn FnOnce(&mut W) + Send>>;

pub struct Mailbox<W> {
    commands: Sender<Command<W>>,
    waker: Arc<Waker>,
}

pub struct Worker<W> {
    pub mailbox: Mailbox<W>,
    thread: Option<JoinHandle<()>>,
}

pub fn random_seed() -> io::Result<u64> {
    let bytes =
        generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(u64::from_le_bytes(bytes.expose()))
}

/// The kernel forwards packets ahead of all programs. A thread that has to wait its turn among them holds up every
/// flow, and its subtunnels take that wait for a queue on the link, or for a stall.
fn go_before_programs() {
    // SAFETY: neither call takes a pointer. On Linux they concern this thread alone.
    unsafe {
        if libc::getpriority(libc::PRIO_PROCESS, 0) > NICENESS {
            // It is refused without CAP_SYS_NICE or the services' LimitNICE, which costs only speed.
            libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS);
        }
    }
}

impl<W> Clone for Mailbox<W> {
    fn clone(&self) -> Self {
        Self {
            commands: self.commands.clone(),
            waker: self.waker.clone(),
        }
    }
}

impl<W> Mailbox<W> {
    /// A failure means that the thread has ended, which [`Worker::is_running`] reports.
    fn post(&self, command: Command<W>) {
        if self.commands.send(command).is_ok() {
            self.waker.wake().ok();
        }
    }

    pub fn tell(&self, command: impl FnOnce(&mut W) + Send + 'static) {
        self.post(Some(Box::new(command)));
    }

    pub fn ask<T: Send + 'static>(&self, question: fn(&mut W) -> T) -> Option<T>
    where
        W: 'static,
    {
        let (reply, answer) = mpsc::channel();
        self.tell(move |task| drop(reply.send(question(task))));
        answer.recv_timeout(REPLY_TIMEOUT).ok()
    }
}

impl<W: Task> Worker<W> {
    /// The task is built inside the thread, because it is not `Send`.
    pub fn start(
        make: impl FnOnce(&Registry, Mailbox<W>) -> io::Result<W> + Send + 'static,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let ((commands, inbox), (started, start)) = (mpsc::channel(), mpsc::channel());
        let mailbox = Mailbox { commands, waker };
        let own_mailbox = mailbox.clone();
        let thread = thread::Builder::new().name("bond".into()).spawn(move || {
            go_before_programs();
            let mut task = match make(poll.registry(), own_mailbox) {
                Ok(task) => task,
                Err(error) => return drop(started.send(Err(error))),
            };
            started.send(Ok(())).ok();
            if let Err(error) = run(&mut task, poll, &inbox) {
                warn!("the bond has stopped: {error}");
            }
            task.stop();
        })?;
        start.recv().map_err(io::Error::other)??;
        Ok(Self {
            mailbox,
            thread: Some(thread),
        })
    }

    pub fn is_running(&self) -> bool {
        (self.thread.as_ref()).is_some_and(|thread| !thread.is_finished())
    }
}

fn run<W: Task>(task: &mut W, mut poll: Poll, inbox: &Receiver<Command<W>>) -> io::Result<()> {
    let mut events = Events::with_capacity(1024);
    loop {
        let timeout = task.tick()?.saturating_duration_since(Instant::now());
        match poll.poll(&mut events, Some(timeout)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                poll.poll(&mut events, Some(Duration::ZERO))?;
            }
            other => other?,
        }
        for event in &events {
            if event.token() != WAKER {
                task.on_event(event);
                continue;
            }
            for command in inbox.try_iter() {
                let Some(command) = command else {
                    return Ok(());
                };
                command(task);
            }
        }
    }
}

impl<W> Drop for Worker<W> {
    fn drop(&mut self) {
        self.mailbox.post(None);
        // A panic has been printed already.
        self.thread.take().map(JoinHandle::join);
    }
}
