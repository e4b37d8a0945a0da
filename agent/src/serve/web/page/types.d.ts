// What the page reads of the agent's JSON. docs/reference.md describes all of it.

interface Reading {
  download_bytes: number;
  upload_bytes: number;
  wins: number;
  srtt_seconds: number | null;
}

interface Link extends Reading {
  interface: string;
  addresses: string[];
  queueing_delay_seconds: number | null;
  quota: { used_bytes: number; limit_bytes: number } | null;
}

interface Rates {
  download_bits_per_second: number;
  upload_bits_per_second: number;
}

interface Bond {
  up: boolean;
  mode: string;
  scheduler: string;
  takes_new_flows: boolean;
  backups: Bond[];
  forwards: { protocol: string; port: number; to: string; refused: string | null }[];
  subtunnels: {
    link: string;
    state: string;
    reason: string | null;
    srtt_seconds: number | null;
    loss: number;
    receive_bits_per_second: number;
    send_bits_per_second: number;
  }[];
}

interface Status {
  version: string;
  flows: number;
  races: number;
  links: Link[];
  bond: Bond | null;
}

interface Sample {
  at: number;
  links: Record<string, Reading | undefined>;
}

interface Change {
  at: number;
  link: string;
  condition: string;
  reasons: string[];
}

interface Past {
  now: number;
  hour: Sample[];
  day: Sample[];
  changes: Change[];
}

interface Host extends Rates {
  address: string;
  flows: number;
  download_bytes: number;
  upload_bytes: number;
  links: { interface: string }[];
}

interface Flow {
  protocol: string | number;
  source: string;
  destination: string;
  wan: string;
  translated: string;
  state: string;
  rule: string | null;
  download_bytes: number;
  upload_bytes: number;
}

interface Explanation {
  outcome: string;
  reason: string;
  rule: number | null;
  rule_name: string | null;
  algorithm: string | null;
  remembered: string | null;
  links: { interface: string; takes_part: boolean; reason: string | null }[];
}
