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
    committed_at timestamp with time zone DEFAULT now() NOT NULL,
    delta_codec text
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
2
\.
COPY public.applicants (digest, name, nonce, code, asked_at) FROM stdin;
\.
COPY public.findings (id, member, job_id, iteration, kind, reason, at) FROM stdin;
\.
COPY public.gate (id, certificate, key, host, port, lan, shared_login) FROM stdin;
\.
COPY public.iterations (job_id, iteration, steps, bytes_up, bytes_down, train_seconds, workers, seen, tuning, metrics, timing, evaluated, committed_at, delta_codec) FROM stdin;
462cceb5	1	40	856	0	0.2547963870001695	2	[[0, 640]]	{"lr": 0.0002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.25482494831085206, "accuracy": 1.0, "held_out_loss": 0.019708830979652703}	{"upload": 0.0176, "compute": 0.1094, "samples": 640, "seconds": 0.2548, "waiting": 0.1037, "download": 0.0241}	t	2027-01-08 14:26:20.656702+00	\N
462cceb5	2	46	1712	856	0.3608112890005941	2	[[0, 672], [904, 952]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.042837700247764586}	{"upload": 0.0, "compute": 0.0183, "samples": 80, "seconds": 0.106, "waiting": 0.0793, "download": 0.0084}	f	2027-01-08 14:26:20.768924+00	int4
462cceb5	3	81	2488	1284	0.41146199500053626	2	[[0, 672], [904, 952], [1136, 1624]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.03432162277034072}	{"upload": 0.0, "compute": 0.0541, "samples": 488, "seconds": 0.0507, "waiting": 0, "download": 0.0143}	f	2027-01-08 14:26:20.818878+00	int4
462cceb5	4	105	3344	2488	0.4899836240001605	2	[[0, 864], [904, 952], [1136, 1624], [2256, 2360]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.01587503987389642}	{"upload": 0.0, "compute": 0.0409, "samples": 296, "seconds": 0.0785, "waiting": 0.0036, "download": 0.034}	f	2027-01-08 14:26:20.897935+00	int4
462cceb5	5	238	4200	3344	0.7525748970001587	2	[[0, 864], [904, 952], [1136, 1656], [2256, 2360], [3240, 5120]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.007286579289695708}	{"upload": 0.0, "compute": 0.1883, "samples": 1912, "seconds": 0.2626, "waiting": 0.0523, "download": 0.0219}	f	2027-01-08 14:26:21.154424+00	int4
462cceb5	6	353	5056	3344	0.8954314520005937	2	[[0, 5120]]	{"lr": 0.0015576562499999998, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.0043234143738455615, "accuracy": 1.0, "held_out_loss": 0.00009881514574772154}	{"upload": 0.0, "compute": 0.1098, "samples": 1704, "seconds": 0.1429, "waiting": 0.0142, "download": 0.0188}	t	2027-01-08 14:26:21.295366+00	int4
684869d1	1	40	856	0	0.15182761699998082	2	[[0, 640]]	{"lr": 0.0002522689245761144, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.25482494831085206, "accuracy": 1.0, "held_out_loss": 0.019708830979652703}	{"upload": 0.0031, "compute": 0.0758, "samples": 640, "seconds": 0.1518, "waiting": 0.0589, "download": 0.0141}	t	2027-01-08 14:26:22.590651+00	\N
684869d1	2	46	1696	856	0.24993922900011967	2	[[0, 688], [848, 872]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.03257776300112406}	{"upload": 0.0, "compute": 0.0126, "samples": 72, "seconds": 0.0981, "waiting": 0.0713, "download": 0.0143}	f	2027-01-08 14:26:22.694329+00	sparse64
684869d1	3	66	2456	856	0.29683087800003705	2	[[0, 688], [848, 872], [1016, 1104], [1216, 1376]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.03571274588184972}	{"upload": 0.0, "compute": 0.039, "samples": 248, "seconds": 0.0469, "waiting": 0, "download": 0.0114}	f	2027-01-08 14:26:22.742594+00	sparse64
684869d1	4	93	3296	3552	0.36748623499988753	2	[[0, 928], [1016, 1104], [1216, 1376], [1984, 2120]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.02349033138968728}	{"upload": 0.0, "compute": 0.0458, "samples": 352, "seconds": 0.0707, "waiting": 0, "download": 0.0412}	f	2027-01-08 14:26:22.809149+00	sparse64
684869d1	5	117	4056	4392	0.444109634000597	2	[[0, 928], [1016, 1376], [1984, 2120], [2808, 2880], [3480, 3672]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.029882991567571113}	{"upload": 0.0, "compute": 0.0495, "samples": 376, "seconds": 0.0766, "waiting": 0.0106, "download": 0.0165}	f	2027-01-08 14:26:22.887099+00	sparse64
684869d1	6	155	4896	5152	0.5138268230002723	2	[[0, 1592], [1984, 2120], [2176, 2360], [2808, 2880], [3480, 3672]]	{"lr": 0.003, "outer_lr": 1.0, "batch_size": 8, "outer_momentum": 0.2928932188134524}	{"loss": 0.006849746723644069}	{"upload": 0.0, "compute": 0.0615, "samples": 488, "seconds": 0.0697, "waiting": 0, "download": 0.0167}	f	2027-01-08 14:26:22.959677+00	sparse64
\.
COPY public.job_events (id, job_id, status, reason, at) FROM stdin;
1	462cceb5	QUEUED	it was submitted	2027-01-08 14:26:20.239261+00
2	462cceb5	RUNNING	its first units were dispatched	2027-01-08 14:26:20.421931+00
3	462cceb5	COMPLETED	all epochs are done	2027-01-08 14:26:21.558809+00
4	684869d1	QUEUED	it was submitted	2027-01-08 14:26:22.266498+00
5	684869d1	RUNNING	its first units were dispatched	2027-01-08 14:26:22.469789+00
\.
COPY public.jobs (id, spec, dataset, output, status, coordinator, iteration, priority, wanted, note, sweep_id, trial, progress, created_at) FROM stdin;
462cceb5	{"name": "finished", "model": {"name": "cnn", "width": 4}, "script": null, "dataset": {"label": null, "source": "/stored/squares.npz", "sampler": "shuffled", "channels": "auto", "image_size": "auto"}, "publish": {"git": null, "hub": null, "wandb": null, "mlflow": null, "hub_public": false, "tensorboard": null, "every_n_iterations": 100}, "priority": 0, "framework": "pytorch", "init_from": null, "resources": {"queues": ["gpu", "cpu", "pi"], "workers": "auto", "memory_gb": 0.0, "gpus_per_worker": 0}, "aggregation": {"method": "mean", "spot_checks": 0.02}, "compression": {"method": "auto", "enabled": true}, "distributed": {"backend": "gloo", "overlap": true, "strategy": "local_steps", "batches_per_work_unit": "auto", "num_workunits_per_update": "auto"}, "evaluations": "auto", "checkpointing": {"store": "s3", "enabled": true, "every_n_steps": 60}, "hyperparameters": {"lr": "auto", "seed": 0, "epochs": 40, "outer_lr": "auto", "precision": "auto", "batch_size": 8, "outer_momentum": "auto"}, "sample_interval": "auto"}	7d2597fc0a53b5200f888cb5c4a690aab3225871ee5469c3f9a1b6f7e25d7a67	/stored/job-3	COMPLETED	gradchord-6e7c55a33a5e1ef7/97233aa7	6	0	\N	all epochs are done	\N	\N	{"at": 1799418381.5614111, "id": "462cceb5", "lr": 0.0015576562499999998, "name": "finished", "note": "", "epochs": 40, "status": "COMPLETED", "metrics": {"loss": 0.0043234143738455615, "accuracy": 1.0, "held_out_loss": 0.00009881514574772154}, "samples": 5120, "warning": null, "workers": [], "iteration": 6, "batch_size": 8, "epochs_done": 40.0, "seconds_left": null, "samples_per_second": 5717.913960427431}	2027-01-08 14:26:20.239261+00
684869d1	{"name": "interrupted", "model": {"name": "cnn", "width": 4}, "script": null, "dataset": {"label": null, "source": "/stored/squares.npz", "sampler": "shuffled", "channels": "auto", "image_size": "auto"}, "publish": {"git": null, "hub": null, "wandb": null, "mlflow": null, "hub_public": false, "tensorboard": null, "every_n_iterations": 100}, "priority": 0, "framework": "pytorch", "init_from": null, "resources": {"queues": ["gpu", "cpu", "pi"], "workers": "auto", "memory_gb": 0.0, "gpus_per_worker": 0}, "aggregation": {"method": "mean", "spot_checks": 0.02}, "compression": {"method": "auto", "enabled": true}, "distributed": {"backend": "gloo", "overlap": true, "strategy": "local_steps", "batches_per_work_unit": "auto", "num_workunits_per_update": "auto"}, "evaluations": "auto", "checkpointing": {"store": "s3", "enabled": true, "every_n_steps": 60}, "hyperparameters": {"lr": "auto", "seed": 0, "epochs": 40, "outer_lr": "auto", "precision": "auto", "batch_size": 8, "outer_momentum": "auto"}, "sample_interval": "auto"}	7d2597fc0a53b5200f888cb5c4a690aab3225871ee5469c3f9a1b6f7e25d7a67	/stored/job-6	RUNNING	gradchord-cebe6983a653b70a/5778e75f	6	0	\N	its first units were dispatched	\N	\N	{"at": 1799418382.5499227, "id": "684869d1", "lr": null, "name": "interrupted", "note": "waiting for its turn", "epochs": 40, "status": "QUEUED", "metrics": {}, "samples": 5120, "warning": null, "workers": [{"name": "pi-ce048d@example", "doing": "idle", "queue": "pi", "device": "cpu (x86_64)", "samples_per_second": null}, {"name": "cpu-7c07dc@example", "doing": "idle", "queue": "cpu", "device": "cpu (x86_64)", "samples_per_second": null}], "iteration": 0, "batch_size": null, "epochs_done": 0.0, "seconds_left": null, "samples_per_second": null}	2027-01-08 14:26:22.266498+00
\.
COPY public.logs (id, job_id, source, level, message, at) FROM stdin;
\.
COPY public.members (handle, name, student_id, email, digest, own, status, reason, strikes, invited_at) FROM stdin;
ada-lovelace	Ada Lovelace	1815	ada@example.org	f22bab605e844b9bf9b6d94e5ada1035cf728aecee1faeb94d265e1207cc39c3	f	active		0	2027-01-08 14:26:23.075878+00
\.
COPY public.sweeps (id, spec, folder, output, status, goal, code, created_at) FROM stdin;
\.
COPY public.work_units (id, job_id, iteration, "position", queue, spans, member, worker, result, weight, compute_seconds, samples, counted_at, day, forfeited) FROM stdin;
e04b6407-c46d-48d3-8b4d-076192300283	462cceb5	1	0	cpu	[[0, 320]]	\N	cpu-7c07dc@example	{"codec": "int4", "steps": 40, "format": 2, "losses": {"loss": 0.2712127208709717}, "pieces": 1, "update": {"size": 428, "sha256": "9c59a1ca66399d6fd35fb0a7c67fe2dcd3fc539eafdaaec841258b8cba15117e"}, "devices": 1, "samples": 320, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.016545624999707798, "compute_seconds": 0.10320151299947611, "download_seconds": 0.029253487000460154}	1	0.10320151299947611	320	2027-01-08 14:26:20.655872+00	2027-01-08	f
115f3c99-e0de-4c31-9e2c-7fde067a3413	462cceb5	1	1	pi	[[320, 640]]	\N	pi-ce048d@example	{"codec": "int4", "steps": 40, "format": 2, "losses": {"loss": 0.23843717575073242}, "pieces": 1, "update": {"size": 428, "sha256": "02f1fda39ac6ff9a8cd0620f99095e26c2207f6b2fb7a284db6a67ee5dcc44cc"}, "devices": 1, "samples": 320, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.01870086600047216, "compute_seconds": 0.11564086999987921, "download_seconds": 0.01892889699956868}	1	0.11564086999987921	320	2027-01-08 14:26:20.655888+00	2027-01-08	f
3e62975c-ff0a-44ec-807d-2bca3c231d10	462cceb5	2	0	cpu.cpu-7c07dc@example	[[640, 904]]	\N	cpu-7c07dc@example	{"codec": "int4", "steps": 4, "format": 2, "losses": {"loss": 0.035496145486831665}, "pieces": 1, "update": {"size": 428, "sha256": "625d27cb2a252283aa1c4579b9d813b3bb6c7a4834af48a3b3f01cc49ec91c64"}, "devices": 1, "samples": 32, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0, "compute_seconds": 0.022289106001153414, "download_seconds": 0.008517149998624518}	1	0.022289106001153414	32	2027-01-08 14:26:20.768622+00	2027-01-08	f
74219a5e-4e59-4128-bbce-a89431e724ee	462cceb5	2	1	pi.pi-ce048d@example	[[904, 1136]]	\N	pi-ce048d@example	{"codec": "int4", "steps": 6, "format": 2, "losses": {"loss": 0.047732070088386536}, "pieces": 1, "update": {"size": 428, "sha256": "ffecc02b31aab267373ff42bf20ad0659a09f7d7c7ff31ace91f21b240fe71f1"}, "devices": 1, "samples": 48, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0, "compute_seconds": 0.014327605000289623, "download_seconds": 0.008361158999832696}	1	0.014327605000289623	48	2027-01-08 14:26:20.768639+00	2027-01-08	f
ef1ebea5-68ad-410a-b377-ad441bb0625f	462cceb5	3	0	cpu.cpu-7c07dc@example	[[1136, 1416]]	\N	cpu-7c07dc@example	{"codec": "int4", "steps": 35, "format": 2, "losses": {"loss": 0.032244644846235}, "pieces": 1, "update": {"size": 388, "sha256": "d957591e2ac8cd2157747b9b2e30ec6051360c2f0e73c5a1cb803a607f5bf933"}, "devices": 1, "samples": 280, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0, "compute_seconds": 0.04633389499485929, "download_seconds": 0.017415644005268405}	1	0.04633389499485929	280	2027-01-08 14:26:20.818608+00	2027-01-08	f
2cd3e70b-6a21-4349-a05e-3ceab3667714	462cceb5	3	1	pi.pi-ce048d@example	[[1416, 1656]]	\N	pi-ce048d@example	{"codec": "int4", "steps": 26, "format": 2, "losses": {"loss": 0.03711755459125225}, "pieces": 1, "update": {"size": 388, "sha256": "d4f00be682b7eb52e8f8b704a2a5b315fc832bd49157c4fb3aaae1026bd46b51"}, "devices": 1, "samples": 208, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0, "compute_seconds": 0.061872349996519915, "download_seconds": 0.011186826003722672}	1	0.061872349996519915	208	2027-01-08 14:26:20.818622+00	2027-01-08	f
1fa74d84-dd76-4835-828c-6214d5cd4f52	462cceb5	4	0	pi.pi-ce048d@example	[[672, 904], [952, 1136], [1656, 2256]]	\N	pi-ce048d@example	{"codec": "int4", "steps": 24, "format": 2, "losses": {"loss": 0.01639355719089508}, "pieces": 1, "update": {"size": 428, "sha256": "5de442bb59d9c5ae091d89ba79eacd77c260cb2bea4de1017065b15c06a713f3"}, "devices": 1, "samples": 192, "optimizer": null, "bytes_down": 388, "upload_seconds": 0.0, "compute_seconds": 0.051165612000659166, "download_seconds": 0.019390549999116047}	1	0.051165612000659166	192	2027-01-08 14:26:20.897616+00	2027-01-08	f
737d5770-34fc-4166-b170-42142025a1b2	462cceb5	4	1	cpu.cpu-7c07dc@example	[[2256, 3240]]	\N	cpu-7c07dc@example	{"codec": "int4", "steps": 13, "format": 2, "losses": {"loss": 0.014917777134821964}, "pieces": 1, "update": {"size": 428, "sha256": "09a9a47b43bfb4d89687600ae5b7d339fb8f969c54dd8360db055a85471f1801"}, "devices": 1, "samples": 104, "optimizer": null, "bytes_down": 816, "upload_seconds": 0.0, "compute_seconds": 0.030582875999243697, "download_seconds": 0.04870896600095875}	1	0.030582875999243697	104	2027-01-08 14:26:20.897629+00	2027-01-08	f
78d0b7ff-dfc0-4d50-812a-5def4576679e	462cceb5	5	0	cpu.cpu-7c07dc@example	[[1624, 1656], [3240, 4272]]	\N	cpu-7c07dc@example	{"codec": "int4", "steps": 133, "format": 2, "losses": {"loss": 0.004978517392524203}, "pieces": 1, "update": {"size": 428, "sha256": "ae358451721532e096bf2a5ee40186ef3d536d16d1a90e1e88286a69a3d0e221"}, "devices": 1, "samples": 1064, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0, "compute_seconds": 0.24854422899898054, "download_seconds": 0.02753989600114437}	1	0.24854422899898054	1064	2027-01-08 14:26:21.154147+00	2027-01-08	f
3e90d221-38a2-4033-b057-17254b07f265	462cceb5	5	1	pi.pi-ce048d@example	[[4272, 5120]]	\N	pi-ce048d@example	{"codec": "int4", "steps": 106, "format": 2, "losses": {"loss": 0.010182543745580709}, "pieces": 1, "update": {"size": 428, "sha256": "d775c11c41a89815c4d70b2919902824c086d7ed17699a62341b7c9de1cfdb16"}, "devices": 1, "samples": 848, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0, "compute_seconds": 0.1281032869937917, "download_seconds": 0.01635039300617791}	1	0.1281032869937917	848	2027-01-08 14:26:21.154159+00	2027-01-08	f
f82911d9-578e-41da-865a-3030ae8e6e9b	462cceb5	6	0	cpu.cpu-7c07dc@example	[[864, 904], [952, 1136], [1656, 2256], [2360, 2459]]	\N	cpu-7c07dc@example	{"codec": "int4", "steps": 115, "format": 2, "losses": {"loss": 0.005544721369882833}, "pieces": 1, "update": {"size": 428, "sha256": "100539053c27296a9fceffd8a05ec7cc0e10b1172648db2b8e75819c5f399505"}, "devices": 1, "samples": 923, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0, "compute_seconds": 0.13196013800188666, "download_seconds": 0.02087884499815118}	1	0.13196013800188666	923	2027-01-08 14:26:21.295115+00	2027-01-08	f
a94a12a1-6ef0-453f-a5f3-b5b1ce9a8b54	684869d1	7	0	pi.pi-ce048d@example	[[2784, 2808], [2880, 3480], [3672, 3800]]	\N	\N	\N	\N	\N	\N	\N	\N	f
a2d36976-4f67-42b6-9da5-fc4231536a7f	462cceb5	6	1	pi.pi-ce048d@example	[[2459, 3240]]	\N	pi-ce048d@example	{"codec": "int4", "steps": 98, "format": 2, "losses": {"loss": 0.0028800515603469674}, "pieces": 1, "update": {"size": 428, "sha256": "feb083e7c15370142419b92b836420b1d2f663928a3c53805f8e62cdaa905e6f"}, "devices": 1, "samples": 781, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0, "compute_seconds": 0.08768897200388892, "download_seconds": 0.01680904599652422}	1	0.08768897200388892	781	2027-01-08 14:26:21.295126+00	2027-01-08	f
fe97a971-1b2c-4b05-8f0d-eb0ea0329e5f	684869d1	1	0	pi	[[0, 320]]	\N	pi-ce048d@example	{"codec": "int4", "steps": 40, "format": 2, "losses": {"loss": 0.2712127208709717}, "pieces": 1, "update": {"size": 428, "sha256": "9c59a1ca66399d6fd35fb0a7c67fe2dcd3fc539eafdaaec841258b8cba15117e"}, "devices": 1, "samples": 320, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0028999870000916417, "compute_seconds": 0.0693067600041104, "download_seconds": 0.015657068996006274}	1	0.0693067600041104	320	2027-01-08 14:26:22.589653+00	2027-01-08	f
456135c6-027c-441d-ae7a-8a6d6cb20d10	684869d1	1	1	cpu	[[320, 640]]	\N	cpu-7c07dc@example	{"codec": "int4", "steps": 40, "format": 2, "losses": {"loss": 0.23843717575073242}, "pieces": 1, "update": {"size": 428, "sha256": "02f1fda39ac6ff9a8cd0620f99095e26c2207f6b2fb7a284db6a67ee5dcc44cc"}, "devices": 1, "samples": 320, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.003200301000106265, "compute_seconds": 0.08227485500083276, "download_seconds": 0.012449445999664022}	1	0.08227485500083276	320	2027-01-08 14:26:22.590075+00	2027-01-08	f
12a6ec5c-8309-495b-b88d-13e2a2bc39e0	684869d1	2	0	pi.pi-ce048d@example	[[640, 848]]	\N	pi-ce048d@example	{"codec": "sparse64", "steps": 6, "format": 2, "losses": {"loss": 0.03351572901010513}, "pieces": 1, "update": {"size": 420, "sha256": "832f13f737562d2030b0154e0a17dd7080c8e8e5d29a08a396ab115a3fecb827"}, "devices": 1, "samples": 48, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0, "compute_seconds": 0.0132242990002851, "download_seconds": 0.018201037999460823}	1	0.0132242990002851	48	2027-01-08 14:26:22.694043+00	2027-01-08	f
db9db97a-7b84-4740-a726-14d7a538688a	684869d1	2	1	cpu.cpu-7c07dc@example	[[848, 1016]]	\N	cpu-7c07dc@example	{"codec": "sparse64", "steps": 3, "format": 2, "losses": {"loss": 0.030701830983161926}, "pieces": 1, "update": {"size": 420, "sha256": "7cefd9a4a41f3acfd68045132445586ddb1010ab07c7e040c5c5d5affe10532a"}, "devices": 1, "samples": 24, "optimizer": null, "bytes_down": 428, "upload_seconds": 0.0, "compute_seconds": 0.011983369999143179, "download_seconds": 0.010307288001058623}	1	0.011983369999143179	24	2027-01-08 14:26:22.694055+00	2027-01-08	f
28726826-26ed-4c93-926c-a45a159182b1	684869d1	3	0	pi.pi-ce048d@example	[[1016, 1216]]	\N	pi-ce048d@example	{"codec": "sparse64", "steps": 11, "format": 2, "losses": {"loss": 0.03963718089190396}, "pieces": 1, "update": {"size": 380, "sha256": "1c616cd659fd13b98c4711603b12cb790446deb30961101bebe9342ef31326f1"}, "devices": 1, "samples": 88, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0, "compute_seconds": 0.034072429001753335, "download_seconds": 0.016930157998103823}	1	0.034072429001753335	88	2027-01-08 14:26:22.742316+00	2027-01-08	f
bae0fbac-8401-4796-861f-c8c10581efd8	684869d1	3	1	cpu.cpu-7c07dc@example	[[1216, 1376]]	\N	cpu-7c07dc@example	{"codec": "sparse64", "steps": 20, "format": 2, "losses": {"loss": 0.033554306626319884}, "pieces": 1, "update": {"size": 380, "sha256": "1604d193bb21e742554299cbfc3f47b5637e61eacf4b9c9cb8e17dc25b3ad487"}, "devices": 1, "samples": 160, "optimizer": null, "bytes_down": 0, "upload_seconds": 0.0, "compute_seconds": 0.0439755419984067, "download_seconds": 0.0059577190013442305}	1	0.0439755419984067	160	2027-01-08 14:26:22.74233+00	2027-01-08	f
7a967c78-0462-4799-b02f-a3c72a98fdbb	684869d1	4	0	pi.pi-ce048d@example	[[688, 848], [872, 1016], [1376, 1984]]	\N	pi-ce048d@example	{"codec": "sparse64", "steps": 27, "format": 2, "losses": {"loss": 0.027805767677448415}, "pieces": 1, "update": {"size": 420, "sha256": "f9f741a8221496a8d9338d1839772500bda48ae405edbbc874a2f6d9f41a021c"}, "devices": 1, "samples": 216, "optimizer": null, "bytes_down": 1348, "upload_seconds": 0.0, "compute_seconds": 0.04532734600070398, "download_seconds": 0.034851859999434964}	1	0.04532734600070398	216	2027-01-08 14:26:22.808841+00	2027-01-08	f
8143381e-9683-4035-9195-358f1884c882	684869d1	4	1	cpu.cpu-7c07dc@example	[[1984, 2808]]	\N	cpu-7c07dc@example	{"codec": "sparse64", "steps": 17, "format": 2, "losses": {"loss": 0.016636403167949003}, "pieces": 1, "update": {"size": 420, "sha256": "dbd6095172d101a8294503986cc96326cfa49037e72f316ee596992017eaf3d8"}, "devices": 1, "samples": 136, "optimizer": null, "bytes_down": 1348, "upload_seconds": 0.0, "compute_seconds": 0.046235991002504306, "download_seconds": 0.047564677997797844}	1	0.046235991002504306	136	2027-01-08 14:26:22.808856+00	2027-01-08	f
312728c4-02dc-4c6f-b143-9fbfe7a0f917	684869d1	5	0	pi.pi-ce048d@example	[[1104, 1216], [2808, 3480]]	\N	pi-ce048d@example	{"codec": "sparse64", "steps": 23, "format": 2, "losses": {"loss": 0.03829896709193354}, "pieces": 1, "update": {"size": 380, "sha256": "15c9c2a96a12af47d36da6f5513cc07db9b6e6865b606a4b5cf44181a389cfba"}, "devices": 1, "samples": 184, "optimizer": null, "bytes_down": 420, "upload_seconds": 0.0, "compute_seconds": 0.04260515700207179, "download_seconds": 0.020560326997838274}	1	0.04260515700207179	184	2027-01-08 14:26:22.886759+00	2027-01-08	f
cf462685-9448-48ad-89f2-d682027387f2	684869d1	5	1	cpu.cpu-7c07dc@example	[[3480, 4184]]	\N	cpu-7c07dc@example	{"codec": "sparse64", "steps": 24, "format": 2, "losses": {"loss": 0.021817681690057118}, "pieces": 1, "update": {"size": 380, "sha256": "59f7a70594ef4d4c4a41c27327563b6e527a935da7f78d83f56a968fd888e6ea"}, "devices": 1, "samples": 192, "optimizer": null, "bytes_down": 420, "upload_seconds": 0.0, "compute_seconds": 0.05644376699910936, "download_seconds": 0.01253137100047752}	1	0.05644376699910936	192	2027-01-08 14:26:22.886777+00	2027-01-08	f
6b297969-4257-4137-82bf-88df59537ff8	684869d1	7	1	cpu.cpu-7c07dc@example	[[3800, 4408]]	\N	\N	\N	\N	\N	\N	\N	\N	f
7f050e2c-69cb-4972-b1d8-7bfbe1f3cf2a	684869d1	6	0	pi.pi-ce048d@example	[[928, 1016], [1376, 1984], [2120, 2176]]	\N	pi-ce048d@example	{"codec": "sparse64", "steps": 38, "format": 2, "losses": {"loss": 0.007144357028760408}, "pieces": 1, "update": {"size": 420, "sha256": "e2207d0775b46bda8a45a5f3d5a362ea0562161f58a7c44f74e993a9b686b583"}, "devices": 1, "samples": 304, "optimizer": null, "bytes_down": 380, "upload_seconds": 0.0, "compute_seconds": 0.05532345700157748, "download_seconds": 0.022897146998730022}	1	0.05532345700157748	304	2027-01-08 14:26:22.959395+00	2027-01-08	f
f8e231af-0d0e-47ce-a97e-d232ded2fbd8	684869d1	6	1	cpu.cpu-7c07dc@example	[[2176, 2784]]	\N	cpu-7c07dc@example	{"codec": "sparse64", "steps": 23, "format": 2, "losses": {"loss": 0.006362999263017074}, "pieces": 1, "update": {"size": 420, "sha256": "e454263c6b022beaf31d99e43bb18b822e50f56a0ab9a00cc1f5cd63ad0a9866"}, "devices": 1, "samples": 184, "optimizer": null, "bytes_down": 380, "upload_seconds": 0.0, "compute_seconds": 0.06771739299983892, "download_seconds": 0.010520874000576441}	1	0.06771739299983892	184	2027-01-08 14:26:22.959409+00	2027-01-08	f
\.
COPY public.workers (name, queues, host, device, gpus, cores, memory_bytes, joined_at) FROM stdin;
pi-ce048d@example	["pi"]	example	cpu (x86_64)	0	2	25272467456	2027-01-08 14:26:20.29214+00
cpu-7c07dc@example	["cpu"]	example	cpu (x86_64)	0	2	25272467456	2027-01-08 14:26:20.290439+00
\.
SELECT pg_catalog.setval('public.findings_id_seq', 1, false);
SELECT pg_catalog.setval('public.job_events_id_seq', 5, true);
SELECT pg_catalog.setval('public.logs_id_seq', 18, true);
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
