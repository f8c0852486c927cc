//! Adding or removing a container that moves no core, without planning the whole node again.
//!
//! Most containers are of this kind. Each function leaves the plan as [`plan`](super::plan) would make
//! it, or else changes nothing and returns false.

use super::{PlacementContext, Plan, ResolvedContainer, assign};
use crate::model::millicores::Millicores;

impl Plan {
    /// Adds a container that may own no cores, if the shared pool has room for its request.
    pub fn try_add(&mut self, context: PlacementContext, new: &ResolvedContainer) -> bool {
        let pool_requests = [self.pool_requests, new.promised_request()].into_iter().sum();
        let fits = pool_requests <= Millicores::of_cpus(self.shared.len());
        let moves_nothing = fits && new.ineligibility(context.mode).is_some();
        if moves_nothing {
            let assignment = assign(context, self, &(&self.shared | &self.lent), new, None);
            self.assignments.push(assignment);
            self.pool_requests = pool_requests;
        }
        moves_nothing
    }

    /// Removes the container at `index`, if it could own no cores and nobody is waiting for room.
    pub fn try_remove(&mut self, index: usize, gone: &ResolvedContainer) -> bool {
        let moves_nothing = self.assignments[index].facts.ineligible.is_some()
            && self.assignments.iter().all(|assignment| assignment.demotion.is_none());
        if moves_nothing {
            self.assignments.remove(index);
            self.pool_requests = self.pool_requests.less(gone.promised_request());
        }
        moves_nothing
    }
}
