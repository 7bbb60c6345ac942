// Predicates and formatting for a job's status.

import { formatCount, formatDuration, joinParts } from "../format.js";

export const isTraining = (job) => ["RUNNING", "RECOVERING"].includes(job.status);
export const isActive = (job) => isTraining(job) || job.status === "QUEUED";
export const isFinal = (job) => ["COMPLETED", "CANCELLED"].includes(job.status);
export const getCompletedFraction = (job) => (job.status === "COMPLETED" ? 1 : job.epochs_done / job.epochs);
export const formatEpochsDone = (job) => (Math.floor(job.epochs_done * 10) / 10).toLocaleString("en");

export function getDisplayStatus(job) {
  if (job.wanted) return job.wanted === "PAUSED" ? "PAUSING" : "CANCELLING";
  return job.status === "CANCELLED" && job.trial?.stopped_early ? "STOPPED EARLY" : job.status;
}

export function formatProgress(job) {
  return joinParts(
    job.iteration && `epoch ${formatEpochsDone(job)} of ${formatCount(job.epochs)}`,
    job.samples_per_second && `${formatCount(job.samples_per_second)} samples/s`,
    isTraining(job) && job.seconds_left && `${formatDuration(job.seconds_left)} left`,
  );
}
