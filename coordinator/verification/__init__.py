"""The update policy for untrusted members: deadlines, clipping and spot checks. Start at `verifier`."""
