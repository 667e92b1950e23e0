"""The compiled rules of the game.

| section of docs/reference/rules.md           | module          |
| -------------------------------------------- | --------------- |
| the order of a step; tokens and trust        | `transition`    |
| payoffs and utility                          | `payoffs`       |
| motives, pools, contexts, lock-outs, cards   | `dealing`       |
| what a seat knows                            | `state`         |
| reward                                       | `rewards`       |
| talk: who receives a message                 | `talk_delivery` |
| talk: false claims and broken promises       | `talk_verdicts` |
| randomness                                   | `rng`           |

The rules are functions over one episode's records. `episode_batch` applies them to a batch of episodes, `parameters`
supplies the scenario's numbers, and `answers` and `column_codec` convert moves and records to and from bytes.
"""
