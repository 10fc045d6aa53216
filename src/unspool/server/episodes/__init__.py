"""`--episodes`: requests that name an episode keep their sampled ids, for a trainer to fetch.

Such a request takes the usual way through the server, with three differences: its prompt comes from the episode's
turns, nothing alters the policy that the trainer has not asked for, and its output is stored before its last frame.

service      which episode a request names, and the trainer's routes
settings     what a trainer may set for an episode
planner      a request's plan, in an episode
capture      a reply's ids, logprobs and weight versions, on their way to the store
store        where episodes are kept, and the store in memory
redis_store  the store that replicas share
"""
