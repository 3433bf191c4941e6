//! Having the kernel judge a request, with the rules, quotas, bucket and lease that packets meet.

use anyhow::{Context, Result};
use aya::{Ebpf, programs::ProgramFd};
use shedder_common::verdict::{Answer, Question};

use super::{object::ASKING_PROGRAM, sys};

pub struct Judge(ProgramFd);

impl Judge {
    pub(super) fn new(ebpf: &Ebpf) -> Result<Self> {
        Ok(Self(ebpf.program(ASKING_PROGRAM).context("no asking program")?.fd()?.try_clone()?))
    }

    pub fn ask(&self, question: &Question) -> Answer {
        let run = sys::test_run(&self.0, bytemuck::bytes_of(question), &mut [], 1);
        run.map_or(Answer::IN_DOUBT, |run| Answer(run.action))
    }
}
