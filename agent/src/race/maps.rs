//! The maps that the race thread uses.

use std::path::Path;

use anyhow::Result;
use bytemuck::Pod;
use synrace_common::{
    Activity, Address, Delays, Flow, FlowKey, Forecast, Grades, Learned, Odds, PairKey, Plan, Site,
};
use synrace_core::monitor::Traffic;

use crate::datapath::maps::{Cell, Table};

/// This thread alone writes them, except for the last three, which it only reads.
pub struct Maps {
    pub site: Cell<Site>,
    pub grades: Published<Grades>,
    pub forecast: Published<Forecast>,
    pub odds: Table<PairKey, Odds>,
    pub delays: Table<Address, Delays>,
    pub plans: Table<Address, Plan>,
    pub learned: Cell<Learned>,
    activity: Cell<Activity>,
    pub flows: Table<FlowKey, Flow>,
}

/// A cell, and what it holds.
pub struct Published<T: Pod>(Cell<T>, T);

impl<T: Pod + PartialEq> Published<T> {
    fn open(pin_dir: &Path, name: &str) -> Result<Self> {
        let cell = Cell::open(pin_dir, name)?;
        let value = cell.get()?;
        Ok(Self(cell, value))
    }

    pub fn update(&mut self, value: T) -> Result<()> {
        if value != self.1 {
            self.0.set(value)?;
            self.1 = value;
        }
        Ok(())
    }
}

impl Maps {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Ok(Self {
            site: Cell::open(pin_dir, "site")?,
            grades: Published::open(pin_dir, "grades")?,
            forecast: Published::open(pin_dir, "forecast")?,
            odds: Table::open(pin_dir, "odds")?,
            delays: Table::open(pin_dir, "delays")?,
            plans: Table::open(pin_dir, "plans")?,
            learned: Cell::open(pin_dir, "learned")?,
            activity: Cell::open(pin_dir, "activity")?,
            flows: Table::open(pin_dir, "flows")?,
        })
    }

    pub fn traffic(&self) -> Result<Traffic> {
        Ok(Traffic {
            learned: self.learned.get()?,
            activity: self.activity.get()?,
        })
    }
}
