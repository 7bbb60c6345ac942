SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.applicants (
    digest text NOT NULL,
    name text NOT NULL,
    nonce text NOT NULL,
    code text,
    asked_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE public.work_units (
    id text NOT NULL,
    job_id text NOT NULL,
    iteration integer NOT NULL,
    "position" integer NOT NULL,
    queue text NOT NULL,
    spans jsonb NOT NULL,
    member text,
    worker text,
    result jsonb,
    weight double precision,
    compute_seconds double precision,
    samples bigint,
    counted_at timestamp with time zone,
    day date,
    forfeited boolean DEFAULT false NOT NULL
);
CREATE VIEW public.daily_credit AS
 SELECT member AS handle,
    job_id,
    day,
    count(*) AS units,
    (sum(samples))::bigint AS samples,
    sum(compute_seconds) AS compute_seconds,
    min(counted_at) AS first_at,
    max(counted_at) AS last_at
   FROM public.work_units
  WHERE ((member IS NOT NULL) AND (worker IS NOT NULL) AND (NOT forfeited))
  GROUP BY member, job_id, day;
CREATE TABLE public.findings (
    id bigint NOT NULL,
    member text NOT NULL,
    job_id text NOT NULL,
    iteration integer NOT NULL,
    kind text NOT NULL,
    reason text NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE SEQUENCE public.findings_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.findings_id_seq OWNED BY public.findings.id;
CREATE TABLE public.gate (
    id integer NOT NULL,
    certificate text NOT NULL,
    key text NOT NULL,
    host text NOT NULL,
    port integer NOT NULL,
    lan boolean NOT NULL,
    shared_login boolean NOT NULL
);
CREATE TABLE public.members (
    handle text NOT NULL,
    name text NOT NULL,
    student_id text NOT NULL,
    email text NOT NULL,
    digest text NOT NULL,
    own boolean NOT NULL,
    status text DEFAULT 'active'::text NOT NULL,
    reason text DEFAULT ''::text NOT NULL,
    strikes integer DEFAULT 0 NOT NULL,
    invited_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE VIEW public.incidents AS
 SELECT members.handle,
    members.name,
    findings.job_id,
    findings.iteration,
    findings.kind,
    findings.reason,
    findings.at
   FROM (public.findings
     JOIN public.members ON ((members.handle = findings.member)))
  WHERE (findings.kind <> 'passed'::text);
CREATE TABLE public.iterations (
    job_id text NOT NULL,
    iteration integer NOT NULL,
    steps bigint NOT NULL,
    bytes_up bigint NOT NULL,
    bytes_down bigint NOT NULL,
    train_seconds double precision NOT NULL,
    workers integer NOT NULL,
    seen jsonb NOT NULL,
    tuning jsonb NOT NULL,
    metrics jsonb NOT NULL,
    timing jsonb NOT NULL,
    evaluated boolean DEFAULT false NOT NULL,
    committed_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE public.job_events (
    id bigint NOT NULL,
    job_id text NOT NULL,
    status text NOT NULL,
    reason text NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE SEQUENCE public.job_events_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.job_events_id_seq OWNED BY public.job_events.id;
CREATE TABLE public.jobs (
    id text NOT NULL,
    spec jsonb NOT NULL,
    dataset text NOT NULL,
    output text NOT NULL,
    status text NOT NULL,
    coordinator text NOT NULL,
    iteration integer NOT NULL,
    priority integer DEFAULT 0 NOT NULL,
    wanted text,
    note text DEFAULT ''::text NOT NULL,
    sweep_id text,
    trial jsonb,
    progress jsonb,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE VIEW public.leaderboard AS
 SELECT members.handle,
    members.name,
    members.student_id,
    members.email,
    members.status,
    members.reason,
    (COALESCE(credit.units, (0)::numeric))::bigint AS units,
    (COALESCE(credit.samples, (0)::numeric))::bigint AS samples,
    COALESCE(credit.compute_seconds, (0)::double precision) AS compute_seconds,
    credit.first_at,
    credit.last_at,
    credit.active_days,
    (( SELECT count(*) AS count
           FROM public.findings
          WHERE ((findings.member = members.handle) AND (findings.kind = 'rejected'::text))) + ( SELECT count(*) AS count
           FROM public.work_units
          WHERE ((work_units.member = members.handle) AND work_units.forfeited))) AS rejected_units
   FROM public.members,
    LATERAL ( SELECT sum(daily_credit.units) AS units,
            sum(daily_credit.samples) AS samples,
            sum(daily_credit.compute_seconds) AS compute_seconds,
            min(daily_credit.first_at) AS first_at,
            max(daily_credit.last_at) AS last_at,
            count(DISTINCT daily_credit.day) AS active_days
           FROM public.daily_credit
          WHERE (daily_credit.handle = members.handle)) credit;
CREATE TABLE public.logs (
    id bigint NOT NULL,
    job_id text,
    source text NOT NULL,
    level text NOT NULL,
    message text NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE SEQUENCE public.logs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.logs_id_seq OWNED BY public.logs.id;
CREATE TABLE public.sweeps (
    id text NOT NULL,
    spec jsonb NOT NULL,
    folder text NOT NULL,
    output text NOT NULL,
    status text NOT NULL,
    goal jsonb,
    code jsonb NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE public.workers (
    name text NOT NULL,
    queues jsonb NOT NULL,
    host text NOT NULL,
    device text NOT NULL,
    gpus integer NOT NULL,
    cores integer NOT NULL,
    memory_bytes bigint NOT NULL,
    joined_at timestamp with time zone DEFAULT now() NOT NULL
);
ALTER TABLE ONLY public.findings ALTER COLUMN id SET DEFAULT nextval('public.findings_id_seq'::regclass);
ALTER TABLE ONLY public.job_events ALTER COLUMN id SET DEFAULT nextval('public.job_events_id_seq'::regclass);
ALTER TABLE ONLY public.logs ALTER COLUMN id SET DEFAULT nextval('public.logs_id_seq'::regclass);
COPY public.alembic_version (version_num) FROM stdin;
1
\.
COPY public.applicants (digest, name, nonce, code, asked_at) FROM stdin;
\.
COPY public.findings (id, member, job_id, iteration, kind, reason, at) FROM stdin;
\.
COPY public.gate (id, certificate, key, host, port, lan, shared_login) FROM stdin;
\.
COPY public.iterations (job_id, iteration, steps, bytes_up, bytes_down, train_seconds, workers, seen, tuning, metrics, timing, evaluated, committed_at) FROM stdin;
e5addc35	1	2	856	0	0.1239502309999807	1	[[0, 32]]	{"lr": 0.0002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.5911954343318939, "accuracy": 0.90625, "held_out_loss": 0.5241073369979858}	{"upload": 0.0065, "compute": 0.0086, "samples": 32, "seconds": 0.124, "waiting": 0.1022, "download": 0.0066}	t	2027-01-06 06:32:31.950763+00
e5addc35	2	4	1712	428	0.21251796599995032	1	[[0, 64]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.42432790994644165}	{"upload": 0.0049, "compute": 0.0049, "samples": 32, "seconds": 0.0886, "waiting": 0.0717, "download": 0.0071}	f	2027-01-06 06:32:32.039005+00
e5addc35	3	6	2568	856	0.31874894699990364	1	[[0, 96]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.368468701839447}	{"upload": 0.0084, "compute": 0.0079, "samples": 32, "seconds": 0.1062, "waiting": 0.0813, "download": 0.0087}	f	2027-01-06 06:32:32.145954+00
e5addc35	4	8	3424	1284	0.40619083199999295	1	[[0, 128]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.32723531126976013}	{"upload": 0.0045, "compute": 0.0065, "samples": 32, "seconds": 0.0874, "waiting": 0.0718, "download": 0.0046}	f	2027-01-06 06:32:32.233184+00
e5addc35	5	10	4280	1712	0.5053893580000022	1	[[0, 160]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.340951606631279}	{"upload": 0.0046, "compute": 0.0066, "samples": 32, "seconds": 0.0992, "waiting": 0.0816, "download": 0.0064}	f	2027-01-06 06:32:32.332761+00
e5addc35	6	12	5136	2140	0.586923478000017	1	[[0, 192]]	{"lr": 0.0022578068749562236, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.20449742674827576}	{"upload": 0.0047, "compute": 0.0049, "samples": 32, "seconds": 0.0815, "waiting": 0.066, "download": 0.0059}	f	2027-01-06 06:32:32.417611+00
e5addc35	7	14	5992	2568	0.6654952059998323	1	[[0, 224]]	{"lr": 0.0019424707192360808, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.1619746834039688}	{"upload": 0.0049, "compute": 0.0064, "samples": 32, "seconds": 0.0786, "waiting": 0.0623, "download": 0.005}	f	2027-01-06 06:32:32.492186+00
e5addc35	8	16	6848	2996	0.7259208430000399	1	[[0, 256]]	{"lr": 0.0016271345635159378, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.23754212260246277}	{"upload": 0.0036, "compute": 0.0041, "samples": 32, "seconds": 0.0604, "waiting": 0.0494, "download": 0.0033}	f	2027-01-06 06:32:32.552127+00
e5addc35	9	18	7704	3424	0.7896327290000045	1	[[0, 288]]	{"lr": 0.0013117984077957948, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.10611323267221451}	{"upload": 0.0032, "compute": 0.0037, "samples": 32, "seconds": 0.0637, "waiting": 0.0535, "download": 0.0034}	f	2027-01-06 06:32:32.616+00
e5addc35	10	20	8560	3852	0.8435915210000076	1	[[0, 320]]	{"lr": 0.0009964622520756518, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.1388794220983982}	{"upload": 0.0033, "compute": 0.0035, "samples": 32, "seconds": 0.054, "waiting": 0.0444, "download": 0.0027}	f	2027-01-06 06:32:32.668921+00
e5addc35	11	22	9416	4280	0.8940965739998319	1	[[0, 352]]	{"lr": 0.0006811260963555087, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.09643442556262016}	{"upload": 0.0032, "compute": 0.0037, "samples": 32, "seconds": 0.0505, "waiting": 0.0409, "download": 0.0026}	f	2027-01-06 06:32:32.721977+00
e5addc35	12	24	10272	4708	0.9537619699999595	1	[[0, 384]]	{"lr": 0.000365789940635366, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.12438298016786575, "accuracy": 1.0, "held_out_loss": 0.11230719741433859}	{"upload": 0.0036, "compute": 0.0045, "samples": 32, "seconds": 0.0597, "waiting": 0.0484, "download": 0.0032}	t	2027-01-06 06:32:32.77956+00
54997fb3	1	2	856	0	0.09000775900017288	1	[[0, 32]]	{"lr": 0.0002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.5911954343318939, "accuracy": 0.90625, "held_out_loss": 0.5241073369979858}	{"upload": 0.0042, "compute": 0.006, "samples": 32, "seconds": 0.09, "waiting": 0.0747, "download": 0.0051}	t	2027-01-06 06:32:33.770206+00
54997fb3	2	4	1712	428	0.19118430700018507	1	[[0, 64]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.42432790994644165}	{"upload": 0.0095, "compute": 0.0115, "samples": 32, "seconds": 0.1012, "waiting": 0.0763, "download": 0.0039}	f	2027-01-06 06:32:33.870092+00
54997fb3	3	6	2568	856	0.24984571500021957	1	[[0, 96]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.368468701839447}	{"upload": 0.003, "compute": 0.0034, "samples": 32, "seconds": 0.0587, "waiting": 0.0485, "download": 0.0037}	f	2027-01-06 06:32:33.945329+00
54997fb3	4	8	3424	1284	0.3287242740000238	1	[[0, 128]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.32723531126976013}	{"upload": 0.0034, "compute": 0.0059, "samples": 32, "seconds": 0.0789, "waiting": 0.0667, "download": 0.0029}	f	2027-01-06 06:32:34.007927+00
54997fb3	5	10	4280	1712	0.39056290500002433	1	[[0, 160]]	{"lr": 0.002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.340951606631279}	{"upload": 0.0032, "compute": 0.0044, "samples": 32, "seconds": 0.0618, "waiting": 0.0498, "download": 0.0044}	f	2027-01-06 06:32:34.069183+00
54997fb3	6	12	5136	2140	0.44268458700003066	1	[[0, 192]]	{"lr": 0.0022578068749562236, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.20449742674827576}	{"upload": 0.0033, "compute": 0.0047, "samples": 32, "seconds": 0.0521, "waiting": 0.0409, "download": 0.0032}	f	2027-01-06 06:32:34.121115+00
\.
COPY public.job_events (id, job_id, status, reason, at) FROM stdin;
1	e5addc35	QUEUED	it was submitted	2027-01-06 06:32:31.753898+00
2	e5addc35	RUNNING	its first units are out	2027-01-06 06:32:31.842389+00
3	e5addc35	COMPLETED	all epochs are done	2027-01-06 06:32:32.99109+00
4	54997fb3	QUEUED	it was submitted	2027-01-06 06:32:33.58543+00
5	54997fb3	RUNNING	its first units are out	2027-01-06 06:32:33.709551+00
\.
COPY public.jobs (id, spec, dataset, output, status, coordinator, iteration, priority, wanted, note, sweep_id, trial, progress, created_at) FROM stdin;
e5addc35	{"name": "finished", "model": {"name": "cnn", "width": 4}, "script": null, "dataset": {"label": null, "source": "/stored/squares.npz", "sampler": "shuffled", "channels": "auto", "image_size": "auto"}, "publish": {"git": null, "hub": null, "wandb": null, "mlflow": null, "hub_public": false, "tensorboard": null, "every_n_iterations": 100}, "priority": 0, "framework": "pytorch", "init_from": null, "resources": {"queues": ["gpu", "cpu", "pi"], "workers": "auto", "memory_gb": 0.0, "gpus_per_worker": 0}, "aggregation": {"method": "mean", "spot_checks": 0.02}, "compression": {"method": "auto", "enabled": true}, "distributed": {"backend": "gloo", "strategy": "local_steps", "batches_per_work_unit": 2, "num_workunits_per_update": 2}, "evaluations": "auto", "checkpointing": {"store": "s3", "enabled": true, "every_n_steps": 8}, "hyperparameters": {"lr": "auto", "seed": 0, "epochs": 3, "precision": "auto", "batch_size": 8}, "sample_interval": "auto"}	1710990df650444dc4b1cda9725c1af91a9ed994cd8831376e0f47c4cb3ebd72	/stored/job-2	COMPLETED	gradchord-602a9959e23b317c/d2e8c304	12	0	\N	all epochs are done	\N	\N	{"at": 1799217152.9950187, "id": "e5addc35", "lr": 0.000365789940635366, "name": "finished", "note": "", "epochs": 3, "status": "COMPLETED", "metrics": {"loss": 0.12438298016786575, "accuracy": 1.0, "held_out_loss": 0.11230719741433859}, "samples": 384, "warning": null, "workers": [], "iteration": 12, "batch_size": 8, "epochs_done": 3.0, "seconds_left": null, "samples_per_second": 402.6161789613149}	2027-01-06 06:32:31.753898+00
54997fb3	{"name": "interrupted", "model": {"name": "cnn", "width": 4}, "script": null, "dataset": {"label": null, "source": "/stored/squares.npz", "sampler": "shuffled", "channels": "auto", "image_size": "auto"}, "publish": {"git": null, "hub": null, "wandb": null, "mlflow": null, "hub_public": false, "tensorboard": null, "every_n_iterations": 100}, "priority": 0, "framework": "pytorch", "init_from": null, "resources": {"queues": ["gpu", "cpu", "pi"], "workers": "auto", "memory_gb": 0.0, "gpus_per_worker": 0}, "aggregation": {"method": "mean", "spot_checks": 0.02}, "compression": {"method": "auto", "enabled": true}, "distributed": {"backend": "gloo", "strategy": "local_steps", "batches_per_work_unit": 2, "num_workunits_per_update": 2}, "evaluations": "auto", "checkpointing": {"store": "s3", "enabled": true, "every_n_steps": 8}, "hyperparameters": {"lr": "auto", "seed": 0, "epochs": 3, "precision": "auto", "batch_size": 8}, "sample_interval": "auto"}	1710990df650444dc4b1cda9725c1af91a9ed994cd8831376e0f47c4cb3ebd72	/stored/job-5	RUNNING	gradchord-93de30e74bf4eeb9/5d8d3e45	6	0	\N	its first units are out	\N	\N	{"at": 1799217153.92798, "id": "54997fb3", "lr": 0.0002522689245761144, "name": "interrupted", "note": "", "epochs": 3, "status": "RUNNING", "metrics": {"loss": 0.5911954343318939}, "samples": 384, "warning": null, "workers": [{"name": "cpu-e42b6b@example", "doing": "idle", "queue": "cpu", "device": "cpu (x86_64)", "samples_per_second": null}], "iteration": 1, "batch_size": 8, "epochs_done": 0.25, "seconds_left": 0.9900853490019017, "samples_per_second": 355.52490535775405}	2027-01-06 06:32:33.58543+00
\.
COPY public.logs (id, job_id, source, level, message, at) FROM stdin;
\.
COPY public.members (handle, name, student_id, email, digest, own, status, reason, strikes, invited_at) FROM stdin;
ada-lovelace	Ada Lovelace	1815	ada@example.org	90c860f00e41653983156c07e6f58722a9d57908fd4f9ed679005da6193691c0	f	active		0	2027-01-06 06:32:34.16975+00
\.
COPY public.sweeps (id, spec, folder, output, status, goal, code, created_at) FROM stdin;
\.
COPY public.work_units (id, job_id, iteration, "position", queue, spans, member, worker, result, weight, compute_seconds, samples, counted_at, day, forfeited) FROM stdin;
71d28c1e-bd22-458f-9d90-4b6ea81ff680	e5addc35	1	0	cpu	[[0, 16]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.5749384760856628}, "pieces": 1, "update": {"size": 428, "sha256": "05b0a99016a72ce57e95eca5d42e1014b391c4574e29ba41a2f86a56ec2657e0"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.00884039099992151, "compute_seconds": 0.012034138999752031, "download_seconds": 0.010895949000314431}	1	0.012034138999752031	16	2027-01-06 06:32:31.949548+00	2027-01-06	f
693dd731-a0a0-4c63-b4c8-f40f7b3ffbb4	e5addc35	1	1	cpu	[[16, 32]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.607452392578125}, "pieces": 1, "update": {"size": 428, "sha256": "f8e71096c81cf54620f22304800cd1758124841d3098a5a99bb28fc1c223a8a9"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.004249493999850529, "compute_seconds": 0.005230679000078453, "download_seconds": 0.00234783700011576}	1	0.005230679000078453	16	2027-01-06 06:32:31.949579+00	2027-01-06	f
945346ad-1bfc-4ded-82f4-730c7d60a62e	e5addc35	2	0	cpu	[[32, 48]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.41955137252807617}, "pieces": 1, "update": {"size": 428, "sha256": "349f4b8fea4fb08ba87aba85fa75b911fcea32453ce36092ba8766db3ee9f9ca"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0059983810001540405, "compute_seconds": 0.00509576600006767, "download_seconds": 0.01202194999996209}	1	0.00509576600006767	16	2027-01-06 06:32:32.0385+00	2027-01-06	f
7be61380-5988-4827-b770-5f3b1bdd5ce6	e5addc35	2	1	cpu	[[48, 64]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.42910444736480713}, "pieces": 1, "update": {"size": 428, "sha256": "29ff1a1ef894ed6d0f693364651a016c3b1b6519abe0818ad1e53d8acb52ad70"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.003886858999976539, "compute_seconds": 0.004709656000159157, "download_seconds": 0.0020790229998510767}	1	0.004709656000159157	16	2027-01-06 06:32:32.038532+00	2027-01-06	f
05e6442c-bab9-4b7a-8472-a8f4df962ef6	e5addc35	3	0	cpu	[[64, 80]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.29900068044662476}, "pieces": 1, "update": {"size": 428, "sha256": "5657f1792e6f7e3af2f04b776d2952ab49fd9d2c1404c5bbf40d41c199e581da"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.01237614299998313, "compute_seconds": 0.0110210579998693, "download_seconds": 0.013622524000311387}	1	0.0110210579998693	16	2027-01-06 06:32:32.145472+00	2027-01-06	f
20a7b5c3-d41c-4e3d-bd0f-bf72df8acd81	e5addc35	3	1	cpu	[[80, 96]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.4379367232322693}, "pieces": 1, "update": {"size": 428, "sha256": "0b77406922ca0ca88e8b2f8286a36713c0b74f7352a8406df1b31b599c798c31"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.004335674000003564, "compute_seconds": 0.0047177970000120695, "download_seconds": 0.0037569440000879695}	1	0.0047177970000120695	16	2027-01-06 06:32:32.145507+00	2027-01-06	f
b7079f75-f202-4e5f-8bb1-f0d4b6e57642	e5addc35	4	0	cpu	[[96, 112]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.29417696595191956}, "pieces": 1, "update": {"size": 428, "sha256": "8d7b459731fca82529bd2e489a18cac6b21d9070c6558d653ac1333e10842de1"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.004517757000030542, "compute_seconds": 0.007225564000009399, "download_seconds": 0.007170212999881187}	1	0.007225564000009399	16	2027-01-06 06:32:32.232584+00	2027-01-06	f
9bbce4c3-a70f-4c6d-8acf-543943e11c07	e5addc35	4	1	cpu	[[112, 128]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.3602936565876007}, "pieces": 1, "update": {"size": 428, "sha256": "ef772d09d53d22ac21e84eb3832a4d3493258867b2083a5cc2caa291d9938824"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.004480320999846299, "compute_seconds": 0.005858210000269537, "download_seconds": 0.0020068659998742078}	1	0.005858210000269537	16	2027-01-06 06:32:32.232624+00	2027-01-06	f
47b5b87f-ea36-477e-9ff3-33c99abe693c	e5addc35	5	0	cpu	[[128, 144]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.4095135033130646}, "pieces": 1, "update": {"size": 428, "sha256": "0a7b210c40cd6c17b27f0d75a6564f85b91eea8d56337d17ed7a5039150ad4f7"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0049479340000289085, "compute_seconds": 0.004825388999734059, "download_seconds": 0.010844662000408789}	1	0.004825388999734059	16	2027-01-06 06:32:32.332205+00	2027-01-06	f
8011c58e-cd24-4264-a95a-49e2400aed90	e5addc35	5	1	cpu	[[144, 160]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.2723897099494934}, "pieces": 1, "update": {"size": 428, "sha256": "7d2fa8162cc61746161cb58f46c962efe220805bb1901cf6c873e00494665850"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.004270465000217882, "compute_seconds": 0.008296524000115824, "download_seconds": 0.001989237999850957}	1	0.008296524000115824	16	2027-01-06 06:32:32.332245+00	2027-01-06	f
d87b205a-4294-4eb8-a749-a7c9c81960a3	e5addc35	6	0	cpu	[[160, 176]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.22959277033805847}, "pieces": 1, "update": {"size": 428, "sha256": "fa60f5bfc94e4a39ec5b45e061e1b46c0665ca29d02a851963bc3177712c62e5"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.005695035999906395, "compute_seconds": 0.004984277999938058, "download_seconds": 0.00913274000004094}	1	0.004984277999938058	16	2027-01-06 06:32:32.416919+00	2027-01-06	f
4295c159-5992-4a05-8708-47fdc2304465	e5addc35	10	0	cpu	[[288, 304]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.18754079937934875}, "pieces": 1, "update": {"size": 428, "sha256": "1768e0f4240c12b06b5641db12ae03a76bbf18ff56e36ddcc056d6cb8ab9972f"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0030572030000257655, "compute_seconds": 0.003144244000168328, "download_seconds": 0.003943343999708304}	1	0.003144244000168328	16	2027-01-06 06:32:32.668523+00	2027-01-06	f
5a769708-5922-4b0b-baa8-755fcb73fd62	e5addc35	6	1	cpu	[[176, 192]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.17940208315849304}, "pieces": 1, "update": {"size": 428, "sha256": "fa68dbdc3d4f0c5f4a991c7b257ba23e0074605bc9aa3acdf89558fda84c2406"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0037520260000292183, "compute_seconds": 0.004782855000030395, "download_seconds": 0.002696831999855931}	1	0.004782855000030395	16	2027-01-06 06:32:32.416959+00	2027-01-06	f
a6c1b67d-efa5-4f93-933a-f0543dadb9c4	e5addc35	7	0	cpu	[[192, 208]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.192315936088562}, "pieces": 1, "update": {"size": 428, "sha256": "cf11d3d7e4d090ce91099191829e4cc09d1dfc7ca6da145333c3f44d9157f787"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.005648836000091251, "compute_seconds": 0.007992266000201198, "download_seconds": 0.007953849999694285}	1	0.007992266000201198	16	2027-01-06 06:32:32.491495+00	2027-01-06	f
ec406e68-6cb4-44cb-a17b-f1820dff2336	e5addc35	7	1	cpu	[[208, 224]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.1316334307193756}, "pieces": 1, "update": {"size": 428, "sha256": "4610d776526c1ee50120dd654cf6b3b1b7d80d27f32323b029c8fb12f931ec7a"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.00413285900003757, "compute_seconds": 0.004793290999941746, "download_seconds": 0.0021163400001569244}	1	0.004793290999941746	16	2027-01-06 06:32:32.491531+00	2027-01-06	f
acaffcbd-6b1d-4a09-bcb5-6b9266d021e8	e5addc35	8	0	cpu	[[224, 240]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.2682119607925415}, "pieces": 1, "update": {"size": 428, "sha256": "33e25e6b82d51df83dace67e885f8b91346ced1bd6468a9390bb03d8fb2e8f0a"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0034857260000080714, "compute_seconds": 0.0032500019999588403, "download_seconds": 0.00439896900002168}	1	0.0032500019999588403	16	2027-01-06 06:32:32.551566+00	2027-01-06	f
2d46ab4b-fff8-46a1-b1a5-01abc400596a	e5addc35	8	1	cpu	[[240, 256]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.20687228441238403}, "pieces": 1, "update": {"size": 428, "sha256": "48925383ef467a871a5ec01ed53e8387066786edd519d8dda09d65b0d7f787d0"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.003636482999809232, "compute_seconds": 0.005041743999981918, "download_seconds": 0.0022982430000411114}	1	0.005041743999981918	16	2027-01-06 06:32:32.551661+00	2027-01-06	f
28c41d8c-7211-498f-a39d-583805d4e1a4	e5addc35	9	0	cpu	[[256, 272]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.11650490760803223}, "pieces": 1, "update": {"size": 428, "sha256": "229f0f85d243a785ede6777f60382fba16ccb88608a5721156a67897ee24f2e5"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.003283223000153157, "compute_seconds": 0.0031992149999950925, "download_seconds": 0.005443968999998106}	1	0.0031992149999950925	16	2027-01-06 06:32:32.61553+00	2027-01-06	f
7a490ee9-aa40-4ee6-8b2d-01939387fd3a	e5addc35	9	1	cpu	[[272, 288]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.09572155773639679}, "pieces": 1, "update": {"size": 428, "sha256": "0bc4b19e28cb8d5ff5a69ba1ff33d114caed99567d39ec3858b80285e68fcb4d"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.003118064000091181, "compute_seconds": 0.0041596189998927, "download_seconds": 0.001276789000030476}	1	0.0041596189998927	16	2027-01-06 06:32:32.615557+00	2027-01-06	f
f72e2d85-0520-4097-8fe9-d4c7ed88f695	e5addc35	10	1	cpu	[[304, 320]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.09021804481744766}, "pieces": 1, "update": {"size": 428, "sha256": "648cfe31c2b58c41f79c47d9ebb0a44fc8e8da5a7b22fc55cf01ea989d67c951"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0035486809999838442, "compute_seconds": 0.0039062179998836655, "download_seconds": 0.00142697399996905}	1	0.0039062179998836655	16	2027-01-06 06:32:32.668548+00	2027-01-06	f
088c332f-6cf4-4e66-bc04-79567e54bd21	e5addc35	11	0	cpu	[[320, 336]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.07714015990495682}, "pieces": 1, "update": {"size": 428, "sha256": "356898d0fcd311a2b68c615376f206388f68d3bc0b69dc373abd317d8b912211"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.003158765000080166, "compute_seconds": 0.0036473889999797393, "download_seconds": 0.004011036999827411}	1	0.0036473889999797393	16	2027-01-06 06:32:32.721506+00	2027-01-06	f
8948fc01-0012-49cc-975e-92889fef2190	e5addc35	11	1	cpu	[[336, 352]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.11572869122028351}, "pieces": 1, "update": {"size": 428, "sha256": "5addf7c0e33e51c5ed2d82c204d8a67b27215110f62556971a747352fc9f4502"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.003292485999963901, "compute_seconds": 0.0037738700000318204, "download_seconds": 0.0012295569999878353}	1	0.0037738700000318204	16	2027-01-06 06:32:32.721536+00	2027-01-06	f
40d03241-30aa-4e49-87a5-c2b416434756	e5addc35	12	0	cpu	[[352, 368]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.13788798451423645}, "pieces": 1, "update": {"size": 428, "sha256": "1d7bb4503d69b5d02ff6d39ed00adb211b00681aa12d50bddead1f086e05e574"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0036681600001884362, "compute_seconds": 0.004721293000102378, "download_seconds": 0.004455122999843297}	1	0.004721293000102378	16	2027-01-06 06:32:32.779154+00	2027-01-06	f
728dc3e7-75f8-411e-8c3d-88d048e77574	e5addc35	12	1	cpu	[[368, 384]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.11087797582149506}, "pieces": 1, "update": {"size": 428, "sha256": "2c4289297a5e29168a32556ea5f45efd357e9a3b1895997b5a21dc25623152ab"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0035427720001734997, "compute_seconds": 0.004222944000048301, "download_seconds": 0.0018542159998560237}	1	0.004222944000048301	16	2027-01-06 06:32:32.779182+00	2027-01-06	f
122e1586-eaa6-4c4a-b690-05d2982e975e	54997fb3	1	0	cpu	[[0, 16]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.5749384760856628}, "pieces": 1, "update": {"size": 428, "sha256": "05b0a99016a72ce57e95eca5d42e1014b391c4574e29ba41a2f86a56ec2657e0"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.004636866000055306, "compute_seconds": 0.006575538000106462, "download_seconds": 0.008351666999715235}	1	0.006575538000106462	16	2027-01-06 06:32:33.768811+00	2027-01-06	f
6758ce00-60a3-4abe-9be7-fa5fa762c541	54997fb3	1	1	cpu	[[16, 32]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.607452392578125}, "pieces": 1, "update": {"size": 428, "sha256": "f8e71096c81cf54620f22304800cd1758124841d3098a5a99bb28fc1c223a8a9"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0038469599999189086, "compute_seconds": 0.005369526000094993, "download_seconds": 0.0017929939999703493}	1	0.005369526000094993	16	2027-01-06 06:32:33.768842+00	2027-01-06	f
82d23179-c61f-4a5d-b32a-c9a86f46f5f4	54997fb3	2	0	cpu	[[32, 48]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.41955137252807617}, "pieces": 1, "update": {"size": 428, "sha256": "349f4b8fea4fb08ba87aba85fa75b911fcea32453ce36092ba8766db3ee9f9ca"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.008609034000073734, "compute_seconds": 0.008307521000233464, "download_seconds": 0.005659220999859826}	1	0.008307521000233464	16	2027-01-06 06:32:33.869737+00	2027-01-06	f
890be955-362c-4c56-9593-c00aa5ef2442	54997fb3	2	1	cpu	[[48, 64]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.42910444736480713}, "pieces": 1, "update": {"size": 428, "sha256": "29ff1a1ef894ed6d0f693364651a016c3b1b6519abe0818ad1e53d8acb52ad70"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.010379893999925116, "compute_seconds": 0.014639392999924894, "download_seconds": 0.002086394000116343}	1	0.014639392999924894	16	2027-01-06 06:32:33.869759+00	2027-01-06	f
2d95fd84-ebe4-4213-b7cc-190b58a9bcf2	54997fb3	3	0	cpu	[[64, 80]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.29900068044662476}, "pieces": 1, "update": {"size": 428, "sha256": "5657f1792e6f7e3af2f04b776d2952ab49fd9d2c1404c5bbf40d41c199e581da"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0032415499999842723, "compute_seconds": 0.004132849000143324, "download_seconds": 0.006240634999812755}	1	0.004132849000143324	16	2027-01-06 06:32:33.93249+00	2027-01-06	f
17b70b85-2c42-4bed-9cc5-04dc53b884f9	54997fb3	3	1	cpu	[[80, 96]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.4379367232322693}, "pieces": 1, "update": {"size": 428, "sha256": "0b77406922ca0ca88e8b2f8286a36713c0b74f7352a8406df1b31b599c798c31"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.002810252000017499, "compute_seconds": 0.0026723939997737034, "download_seconds": 0.0011914400001842296}	1	0.0026723939997737034	16	2027-01-06 06:32:33.932525+00	2027-01-06	f
4403d6c8-5437-4bc4-a1f9-7ce3850b2df2	54997fb3	4	0	cpu	[[96, 112]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.29417696595191956}, "pieces": 1, "update": {"size": 428, "sha256": "8d7b459731fca82529bd2e489a18cac6b21d9070c6558d653ac1333e10842de1"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0031420300001627766, "compute_seconds": 0.008369263000076899, "download_seconds": 0.0044434159999582334}	1	0.008369263000076899	16	2027-01-06 06:32:34.007442+00	2027-01-06	f
89b79806-a569-43b6-b58d-93037ec20a25	54997fb3	4	1	cpu	[[112, 128]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.3602936565876007}, "pieces": 1, "update": {"size": 428, "sha256": "ef772d09d53d22ac21e84eb3832a4d3493258867b2083a5cc2caa291d9938824"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.003583513999956267, "compute_seconds": 0.0033977640000557585, "download_seconds": 0.001424340000085067}	1	0.0033977640000557585	16	2027-01-06 06:32:34.007466+00	2027-01-06	f
b15fe4e4-62b8-40f3-9705-a7b6d3d7cc53	54997fb3	5	0	cpu	[[128, 144]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.4095135033130646}, "pieces": 1, "update": {"size": 428, "sha256": "0a7b210c40cd6c17b27f0d75a6564f85b91eea8d56337d17ed7a5039150ad4f7"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.00375073500003964, "compute_seconds": 0.00322673699997722, "download_seconds": 0.0075803390000146464}	1	0.00322673699997722	16	2027-01-06 06:32:34.068423+00	2027-01-06	f
845e9d63-0246-40e7-9dc2-80705813dc36	54997fb3	5	1	cpu	[[144, 160]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.2723897099494934}, "pieces": 1, "update": {"size": 428, "sha256": "7d2fa8162cc61746161cb58f46c962efe220805bb1901cf6c873e00494665850"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0026475270001355966, "compute_seconds": 0.005599462000191124, "download_seconds": 0.0012178699996638898}	1	0.005599462000191124	16	2027-01-06 06:32:34.068447+00	2027-01-06	f
f9abcb9c-f8c4-47a3-828d-ee632a76e80c	54997fb3	6	0	cpu	[[160, 176]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.22959277033805847}, "pieces": 1, "update": {"size": 428, "sha256": "fa60f5bfc94e4a39ec5b45e061e1b46c0665ca29d02a851963bc3177712c62e5"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.003615982000155782, "compute_seconds": 0.006175626999947781, "download_seconds": 0.004747051999856922}	1	0.006175626999947781	16	2027-01-06 06:32:34.120422+00	2027-01-06	f
d3b42e5d-4ed8-45cd-bb4f-af3fd106148e	54997fb3	6	1	cpu	[[176, 192]]	\N	cpu-e42b6b@example	{"codec": "int4", "steps": 2, "format": 1, "losses": {"loss": 0.17940208315849304}, "pieces": 1, "update": {"size": 428, "sha256": "fa68dbdc3d4f0c5f4a991c7b257ba23e0074605bc9aa3acdf89558fda84c2406"}, "devices": 1, "samples": 16, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0030126560000098834, "compute_seconds": 0.0032544689997848764, "download_seconds": 0.0017225180001787521}	1	0.0032544689997848764	16	2027-01-06 06:32:34.12044+00	2027-01-06	f
\.
COPY public.workers (name, queues, host, device, gpus, cores, memory_bytes, joined_at) FROM stdin;
cpu-e42b6b@example	["cpu"]	example	cpu (x86_64)	0	2	25273532416	2027-01-06 06:32:31.795484+00
\.
SELECT pg_catalog.setval('public.findings_id_seq', 1, false);
SELECT pg_catalog.setval('public.job_events_id_seq', 5, true);
SELECT pg_catalog.setval('public.logs_id_seq', 15, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.applicants
    ADD CONSTRAINT applicants_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.findings
    ADD CONSTRAINT findings_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.gate
    ADD CONSTRAINT gate_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.iterations
    ADD CONSTRAINT iterations_pkey PRIMARY KEY (job_id, iteration);
ALTER TABLE ONLY public.job_events
    ADD CONSTRAINT job_events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.logs
    ADD CONSTRAINT logs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.members
    ADD CONSTRAINT members_digest_key UNIQUE (digest);
ALTER TABLE ONLY public.members
    ADD CONSTRAINT members_pkey PRIMARY KEY (handle);
ALTER TABLE ONLY public.sweeps
    ADD CONSTRAINT sweeps_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.work_units
    ADD CONSTRAINT work_units_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (name);
CREATE INDEX ix_findings_member ON public.findings USING btree (member);
CREATE INDEX ix_iterations_evaluated ON public.iterations USING btree (job_id, iteration) WHERE evaluated;
CREATE INDEX ix_job_events_job_id ON public.job_events USING btree (job_id);
CREATE INDEX ix_jobs_sweep_id ON public.jobs USING btree (sweep_id);
CREATE INDEX ix_logs_job ON public.logs USING btree (job_id, id);
CREATE INDEX ix_work_units_job_iteration ON public.work_units USING btree (job_id, iteration);
CREATE INDEX ix_work_units_member ON public.work_units USING btree (member, job_id, iteration) WHERE (member IS NOT NULL);
ALTER TABLE ONLY public.findings
    ADD CONSTRAINT findings_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.findings
    ADD CONSTRAINT findings_member_fkey FOREIGN KEY (member) REFERENCES public.members(handle);
ALTER TABLE ONLY public.iterations
    ADD CONSTRAINT iterations_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.job_events
    ADD CONSTRAINT job_events_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_sweep_id_fkey FOREIGN KEY (sweep_id) REFERENCES public.sweeps(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.work_units
    ADD CONSTRAINT work_units_job_id_fkey FOREIGN KEY (job_id) REFERENCES public.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.work_units
    ADD CONSTRAINT work_units_member_fkey FOREIGN KEY (member) REFERENCES public.members(handle);
